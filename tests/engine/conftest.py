import pytest

from tests.support.costs import assume_costs
from tests.support.engine import build


@pytest.fixture(scope="session")
def shared_engine(tiny):
    """Its pool is small enough that cached pages go to the host tier and back."""
    return assume_costs(build(tiny.target, tiny.draft, kv_size="1Mi", host_offload="4Mi"))


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    assert not shared_engine.busy
    assert shared_engine.pool.free == shared_engine.pool.pages

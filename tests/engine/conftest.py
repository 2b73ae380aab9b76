import pytest

from tests.costs import assume_costs
from tests.engine.driving import build


@pytest.fixture(scope="session")
def shared_engine(tiny):
    return assume_costs(build(tiny.target, tiny.draft))


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    assert not shared_engine.busy
    assert shared_engine.pool.free == shared_engine.pool.pages

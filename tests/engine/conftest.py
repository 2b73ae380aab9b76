import pytest

from tests.engine.driving import build


@pytest.fixture(scope="session")
def shared_engine(tiny):
    return build(tiny.target, tiny.draft)


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    assert not shared_engine.busy
    assert shared_engine.pool.free == shared_engine.pool.pages

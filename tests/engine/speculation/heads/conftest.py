import pytest
import torch

from tests.engine.speculation.heads.support import train_heads


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    return train_heads(tmp_path_factory.getbasetemp() / "heads")


@pytest.fixture
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture(params=["medusa", "eagle", "dflash"])
def kind(request):
    return request.param

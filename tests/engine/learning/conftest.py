import pytest
import torch

from specfleet_store.samples import write_samples
from specfleet_store.store import FolderStore
from tests.support.replies import greedy_samples, origin_of


@pytest.fixture(autouse=True)
def one_thread():
    """A second thread only slows a tiny model down."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def few_prompts(tiny):
    """The origin and the samples of traffic that repeats three prompts, which any draft can learn in a few steps."""
    return origin_of(tiny.target), greedy_samples(tiny.target, 3) * 36


@pytest.fixture
def store(tmp_path, few_prompts):
    store = FolderStore(tmp_path / "store")
    write_samples(store, *few_prompts, captured_at=1000)
    return store

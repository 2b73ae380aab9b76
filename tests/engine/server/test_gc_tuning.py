"""What the cycle collector walks in a process that serves."""

import gc

import pytest
import torch

from specfleet_api.policy import Policy
from specfleet_api.settings import DraftQuantization, EngineSettings
from specfleet_engine.server import main
from specfleet_engine.server.draft_worker import main as draft_worker_main


@pytest.fixture
def collector():
    before = gc.get_threshold()
    gc.unfreeze()
    yield
    gc.unfreeze()
    gc.set_threshold(*before)


@pytest.mark.parametrize(
    "load",
    [
        lambda settings: main._load(settings, Policy()),
        lambda settings: draft_worker_main.load(settings, DraftQuantization.NONE, None, None),
    ],
    ids=["engine", "draft worker"],
)
def test_it_skips_the_imports_but_can_free_a_model(collector, tiny, load):
    loaded = load(EngineSettings(tiny.target, device="cpu", kv_size="8Mi", threads=1))
    walked = set(map(id, gc.get_objects()))
    assert id(loaded) in walked and id(vars(torch)) not in walked
    assert gc.get_threshold()[0] == 10_000

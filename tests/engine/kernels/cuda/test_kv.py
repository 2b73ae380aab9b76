"""The checks of the KV cache that every back end must pass, and moves that take several launches."""

import pytest
import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cuda import moves
from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.forward_batch import SequenceSlice
from tests.engine.kernels.cuda.support import CHIP, DEVICE
from tests.support.engine import build
from tests.support.kv_checks import Bench, KvChecks

pytestmark = pytest.mark.slow


class TestCuda(KvChecks):
    @pytest.fixture
    def kernels(self):
        return CudaKernels(CHIP, 128, 256)


def test_moves_share_a_launch_unless_they_share_a_page_or_are_too_many(monkeypatch):
    """The interpreter runs blocks one after another, so only the launches can show a race."""
    launches = []

    class Counting(DeviceInfo):
        def run(self, kernel, grid, args, constants):
            launches.append(grid[0])
            super().run(kernel, grid, args, constants)

    monkeypatch.setattr(moves, "_LAUNCH_MOVES", 8)
    kernels = CudaKernels(Counting(**vars(CHIP)), 128, 256)
    bench = Bench(kernels, KvDtype.AUTO)
    kernels.write_page(bench.cache, 3, before := torch.randn(bench.cache.page_shape))
    launches.clear()
    for page in (0, 1, 2, 1):
        kernels.move(bench.cache, [page], [(5, 4)])
    kernels.flush()
    assert launches == [3, 1]
    kernels.move(bench.cache, [3], [(slot + 2, slot) for slot in range(30)])
    assert torch.equal(bench.read([3])[:30], before[2:])


def test_a_plan_has_room_for_many_sequences_that_share_their_pages(tiny):
    sizes = {"max_tokens": 16, "max_sequences": 12, "kv_size": "1Mi", "max_model_len": 2048}
    runner = build(tiny.target, backend="cuda", device=DEVICE.type, **sizes).target.runner
    plan = [SequenceSlice(list(range(128)), 2047, [0], [2047], 2048, [], [])] * 12
    assert len(runner.logits.stage(plan)) > 12 * 128

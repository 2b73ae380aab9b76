"""The checks of the KV cache that every back end must pass, and moves that take several launches."""

import pytest
import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.forward_batch import ForwardBatch, SequenceSlice, dummy_batch
from tests.engine.kernels.cuda.support import DEVICE, DEVICE_INFO, ON_GPU
from tests.support.engine import build
from tests.support.kv_checks import AttentionModel, KvChecks

pytestmark = pytest.mark.slow


class TestCuda(KvChecks):
    @pytest.fixture
    def kernels(self):
        return CudaKernels(DEVICE_INFO, 128, 256)


def test_moves_share_a_launch_unless_they_share_a_page_or_are_too_many():
    """The interpreter runs blocks one after another, so only the launches can show a race."""
    launches = []

    class Counting(DeviceInfo):
        def run(self, kernel, grid, args, constants):
            launches.append(grid[0])
            super().run(kernel, grid, args, constants)

    kernels = CudaKernels(Counting(**vars(DEVICE_INFO)), 128, 256, max_launch_moves=8)
    model = AttentionModel(kernels, KvDtype.AUTO)
    before = torch.randn(model.cache.page_shape)
    kernels.write_page(model.cache, 3, before)
    launches.clear()
    for page in (0, 1, 2, 1):
        kernels.move(model.cache, [page], [(5, 4)])
    kernels.flush()
    assert launches == [3, 1]
    kernels.move(model.cache, [3], [(slot + 2, slot) for slot in range(30)])
    assert torch.equal(model.read([3])[:30], before[2:])


def test_the_metadata_has_room_for_many_sequences_that_share_their_pages(tiny, untimed):
    sizes = {"max_tokens": 16, "max_sequences": 12, "kv_size": "1Mi", "max_model_len": 2048}
    runner = build(tiny.target, backend="cuda", device=DEVICE.type, **sizes).runner
    batch = [
        SequenceSlice(
            list(range(128)), 2047, tokens=[0], positions=[2047], context_len=2048, masks=[], sampling_metadata=[]
        )
    ] * 12
    assert len(runner.logits.stage(ForwardBatch.of(batch))) > 12 * 128


def test_logits_are_sized_by_the_sequences_and_not_by_the_tokens_of_a_pass(tiny, untimed):
    runner = build(tiny.target, backend="cuda", device=DEVICE.type, max_tokens=2048, kv_size="1Mi").runner
    logits = runner.logits(dummy_batch(1))
    assert logits.untyped_storage().nbytes() == 768 * logits.nbytes and runner.max_scored_rows == 768


@pytest.mark.parametrize("backend", ["cuda"] if ON_GPU else ["cuda", "cpu"])
def test_a_slice_may_not_reach_into_the_next_ones_pages(tiny, untimed, backend):
    device = DEVICE.type if backend == "cuda" else "cpu"
    runner = build(tiny.target, backend=backend, device=device, max_tokens=16, kv_size="1Mi").runner
    inside = SequenceSlice([1], 0, tokens=[0], positions=[0], context_len=1, masks=[], sampling_metadata=[])
    outside = inside._replace(start=runner.page_tokens, context_len=runner.page_tokens + 1)
    with pytest.raises(AssertionError):
        runner.logits(ForwardBatch.of([outside, inside]))

"""The grouped expert products against dense arithmetic."""

from array import array

import pytest
import torch
from torch.nn import functional

from specfleet_engine.kernels.cuda import moe, rowwise
from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.cuda.layout import HEADER
from specfleet_engine.kernels.interface import Mixture
from specfleet_engine.kernels.quantised import to_int4, to_int8
from tests.engine.kernels.cuda.support import DEVICE, DEVICE_INFO, DTYPES, TOLERANCE, error, normal


def metadata_of(real, rows):
    """Batch metadata of `rows` rows, of which all but the first `real` are padding."""
    values = array("q", [0] * HEADER.value + [0] * 6 * real + [0, 0, -1, 0, 0, 0] * (rows - real))
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("real", "chosen", "normalised", "round_"), [(1, 2, True, None), (180, 3, False, to_int8), (2, 2, True, to_int4)]
)
def test_each_row_gets_its_own_experts(dtype, real, chosen, normalised, round_):
    kernels = CudaKernels(DEVICE_INFO, 1, 16)
    count = 6
    rows = real + 3
    x = normal(rows, 96, dtype=dtype)
    scores = normal(rows, count, seed=1)
    packed = [
        [kernels.pack(round_(w) if round_ else w, int8=False) for w in normal(count, *shape, dtype=dtype, seed=2) / 8]
        for shape in ((160, 96), (96, 80))
    ]
    gate_up, down = map(kernels.stack, packed)
    first, second = (torch.stack([matrix.values().double() for matrix in matrices]) for matrices in packed)
    gate, up = torch.einsum("ri,eoi->reo", x.double(), first).chunk(2, dim=2)
    outputs = torch.einsum("rei,eoi->reo", functional.silu(gate) * up, second)
    weights, picks = scores.softmax(1).topk(chosen)
    weights = weights / weights.sum(1, keepdim=True) if normalised else weights
    expected = (torch.zeros_like(scores).scatter(1, picks, weights)[..., None] * outputs).sum(1)

    parts = moe.fused_moe(
        DEVICE_INFO, metadata_of(real, rows), x, scores, Mixture(gate_up, down, count, chosen, normalised)
    )
    assert error(parts.sum(0)[:real], expected[:real]) < TOLERANCE[dtype]


def test_query_and_key_heads_are_normed_and_values_are_not():
    parts = normal(2, 3, 5 * 64)
    weights = normal(4, 64, seed=1)
    expected = parts.sum(0).view(3, 5, 64)
    expected[:, :4] = functional.rms_norm(expected[:, :4], [64], eps=1e-3) * weights
    assert error(rowwise.norm_heads(DEVICE_INFO, parts, weights, 1e-3), expected.flatten(1)) < TOLERANCE[torch.float32]

"""MXFP4 weights in the GPU's products, against the decoder of transformers."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specfleet_engine.checkpoint.quantization import mxfp4
from specfleet_engine.kernels.cuda import matmul
from specfleet_engine.kernels.quantised import to_compact
from tests.engine.kernels.cuda.support import DEVICE, DEVICE_INFO, DTYPES
from tests.support.mxfp4 import random_mxfp4


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_weights_stay_in_4_bits_and_lose_nothing(dtype):
    blocks, scales = random_mxfp4(1, 70, 96)
    matrix = to_compact(mxfp4.decode(blocks[0], scales[0]), DEVICE)
    assert matrix.weight.nbytes == blocks.nbytes
    columns = matmul.multiply(DEVICE_INFO, torch.eye(96, dtype=dtype, device=DEVICE), matrix).sum(0)
    assert torch.equal(columns.cpu(), convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0])

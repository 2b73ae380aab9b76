"""These tests run on the GPU if there is one, and under Triton's interpreter if not."""

import os
import random

import pytest
import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.interface import KvCache
from specfleet_engine.kernels.kv_formats import HeadFormat
from tests.support.kernels import Rig
from tests.support.tiny_models import VOCAB
from tests.support.trees import Tree

ON_GPU = os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DEVICE_INFO = DeviceInfo.of(DEVICE)
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
"""The interpreter has no bfloat16 arithmetic."""
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def error(got, expected):
    """The greatest relative error of any row."""
    got = got.double().cpu()
    expected = expected.double().cpu()
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(torch.inf).max().item()


def dirty_cache(pages, page_tokens, heads, kv_heads, dim, dtype, kind=KvDtype.AUTO, layers=2, positions=512):
    """A cache in which every byte reads as NaN. Its pages are larger than the model needs, as a draft's are."""
    size = page_tokens * layers * 2 * kv_heads * HeadFormat(kind, dtype, dim).size_bytes
    memory = torch.full((pages, size + 256), 255, dtype=torch.uint8, device=DEVICE)
    angles = torch.outer(torch.arange(positions).float(), 1e4 ** -(torch.arange(0, dim, 2) / dim))
    rope = torch.stack([angles.cos(), angles.sin()], dim=1)[:, None].to(DEVICE)
    return KvCache(memory, rope, dtype, page_tokens, layers, heads, kv_heads, dim, kind)


def cuda_rig(model, **options):
    return Rig(model, CudaKernels(DEVICE_INFO, 512, VOCAB), **options)


def random_tree(nodes, seed=0):
    tree = Tree(0)
    rng = random.Random(seed)
    for token in range(nodes):
        tree.add(rng.randrange(max(0, token - 5), token + 1), token)
    return tree

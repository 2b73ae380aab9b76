"""What a compiler and the meta device can show about GPUs that are not here."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.shapes import RandomWeights, save_shape
from specfleet_api.settings import StartupError
from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.kv_sizes import kv_cache, kv_token_bytes
from specfleet_engine.models.registry import load_model
from tests.engine.kernels.cuda.compiling import GPUS, META, LaunchRecorder
from tests.support.engine import build
from tests.support.kernels import MetaProcessGroup, full_only

KERNELS = {
    "_attend",
    "_merge",
    "_accumulate_scores",
    "_store",
    "_move_slots",
    "_gather",
    "_add_norm",
    "_activate",
    "_multiply",
}
KERNELS |= {"_find_cutoff", "_chunk_top_k", "_merge_top_k", "_branch", "_norm_heads", "_route", "_group", "_expert"}
KERNELS |= {"_add_normed", "_norm_qk", "_shrink", "_expand"}
MATRIX_KERNELS = {"_attend", "_accumulate_scores", "_multiply", "_expert", "_shrink", "_expand"}


def python(*args):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-m", *map(str, args)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(1800)  # with an empty cache, Triton takes many minutes for sm_100
@pytest.mark.parametrize(("capability", "scope"), [(90, "kernels"), *(full_only(gpu, "variants") for gpu in GPUS)])
def test_every_launch_compiles_and_fits_the_gpus_shared_memory(capability, scope):
    _, shared_bytes = GPUS[capability]
    kernels = list(map(json.loads, python("tests.engine.kernels.cuda.compiling", capability, scope).splitlines()))
    assert {kernel["name"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["cubin"] and kernel["shared"] <= shared_bytes, kernel
        if kernel["name"] in MATRIX_KERNELS and {"*bf16", "*fp16"} & {*kernel["types"]}:
            assert kernel["tensor_cores"], kernel


class OnlyMeta(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert all(x.is_meta for x in tree_leaves([args, kwargs, result]) if isinstance(x, torch.Tensor)), operation
        return result


@pytest.mark.parametrize(
    ("name", "int8", "return_attention_scores", "ranks", "lora_slots"),
    [
        ("1B", False, False, 1, 0),
        ("1B", True, True, 1, 0),
        ("30B-A3B", False, False, 8, 0),
        ("gemma-27B", False, False, 1, 2),
        full_only("gpt-oss-20B", False, False, 2, 2),
        full_only("olmo-7B", False, False, 1, 0),
    ],
)
def test_what_a_graph_holds_reads_nothing_back_and_touches_no_host_tensor(
    tmp_path, name, int8, return_attention_scores, ranks, lora_slots
):
    config = read_config(save_shape(tmp_path, name, num_hidden_layers=2))
    device_info = LaunchRecorder(META, 90, *GPUS[90])
    kernels = CudaKernels(device_info, 2048, config.vocabulary)
    process_group = MetaProcessGroup(ranks) if ranks > 1 else None
    model = load_model(config, RandomWeights(torch.bfloat16, META), kernels, int8=int8, process_group=process_group)
    if lora_slots:
        model.enable_lora(lora_slots, max_rank=16)
    memory = kernels.allocate(16 * kv_token_bytes(model.config, torch.bfloat16))[None]
    program = kernels.compile(
        model,
        kv_cache(model.config, memory, torch.bfloat16, 16, 64, return_attention_scores=return_attention_scores),
        2048,
    )
    device_info.launches.clear()
    with OnlyMeta():
        for shape in program.shapes:
            program.run_graph_body(shape)
    launched = [kernel.__name__ for kernel, _ in device_info.launches]
    assert launched.count("_attend") == 2 * len(program.shapes) > 100
    assert launched.count("_accumulate_scores") == return_attention_scores * len(program.shapes)
    assert process_group is None or process_group.all_reduces == 4 * (1 + len(program.shapes))


def test_a_triton_that_cannot_build_its_driver_is_named(tiny, monkeypatch):
    def fail(device):
        raise subprocess.CalledProcessError(1, "gcc")

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(DeviceInfo, "of", fail)
    with pytest.raises(StartupError, match=r"needs a C compiler, Python's headers.*gcc"):
        build(tiny.target, backend="cuda")


def test_the_cuda_back_end_is_refused_on_a_cpu(tiny, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(StartupError, match="cuda back end cannot run: it needs a GPU"):
        build(tiny.target, backend="cuda")

"""What a compiler and the meta device can show about GPUs that are not here."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.shapes import RandomWeights, save_shape
from specfleet_api.settings import StartupError
from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.llama import Llama
from tests.engine.kernels.cuda.compiling import GPUS, META, MetaPeers, Recorder
from tests.support.engine import build

KERNELS = {"_attend", "_merge", "_tally", "_store", "_compact", "_gather", "_add_norm", "_activate", "_multiply"}
KERNELS |= {"_cut", "_shortlist", "_choose", "_branch", "_norm_heads", "_route", "_group", "_expert"}


def python(*args):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-m", *map(str, args)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_launch_compiles_for_each_gpu_and_fits_its_shared_memory():
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda capability: python("tests.engine.kernels.cuda.compiling", capability), GPUS))
    for (capability, (_, shared_bytes)), output in zip(GPUS.items(), outputs, strict=True):
        kernels = list(map(json.loads, output.splitlines()))
        assert {kernel["name"] for kernel in kernels} == KERNELS
        for kernel in kernels:
            assert kernel["cubin"] and kernel["shared"] <= shared_bytes, (capability, kernel)
            if kernel["name"] in ("_attend", "_tally", "_multiply", "_expert") and {"*bf16", "*fp16"} & {
                *kernel["types"]
            }:
                assert kernel["tensor_cores"], (capability, kernel)


class OnlyMeta(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert all(x.is_meta for x in tree_leaves([args, kwargs, result]) if isinstance(x, torch.Tensor)), operation
        return result


@pytest.mark.parametrize(
    ("name", "int8", "return_attention_scores", "ranks"),
    [("1B", False, False, 1), ("1B", True, True, 1), ("30B-A3B", False, False, 8)],
)
def test_what_a_graph_holds_reads_nothing_back_and_touches_no_host_tensor(
    tmp_path, name, int8, return_attention_scores, ranks
):
    config = read_config(save_shape(tmp_path, name, num_hidden_layers=2))
    device_info = Recorder(META, 90, *GPUS[90])
    kernels = CudaKernels(device_info, 2048, config.vocabulary)
    process_group = MetaPeers(ranks) if ranks > 1 else None
    model = Llama(config, RandomWeights(torch.bfloat16, META), kernels, int8, process_group)
    memory = kernels.allocate(16 * model.config.token_bytes(torch.bfloat16))[None]
    program = kernels.compile(
        model, model.config.cache(memory, torch.bfloat16, 16, 64, return_attention_scores=return_attention_scores), 2048
    )
    device_info.launches.clear()
    with OnlyMeta():
        for shape in program.shapes:
            program.region(shape)
    assert sum(kernel.__name__ == "_attend" for kernel, _ in device_info.launches) == 2 * len(program.shapes) > 100
    assert sum(kernel.__name__ == "_tally" for kernel, _ in device_info.launches) == return_attention_scores * len(
        program.shapes
    )
    assert process_group is None or process_group.sums == 4 * (1 + len(program.shapes))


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

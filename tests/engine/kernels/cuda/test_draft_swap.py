"""A draft swap compiles nothing between two steps, captures a few graphs at a time, and breaks no live graph."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import triton

from specfleet_api.settings import DraftChoice
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.distributed.collectives import Collectives
from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.graphs import PendingCaptures, capture_graphs
from specfleet_engine.loader.precompile import trace_launches
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.kv_sizes import kv_cache, kv_token_bytes
from specfleet_engine.models.llama import Llama
from tests.engine.kernels.cuda.support import DEVICE, DEVICE_INFO, ON_GPU, normal
from tests.support.costs import assume_costs
from tests.support.engine import adaptive, ask, build, fixed, run, solo
from tests.support.tiny_models import QWEN3_MOE, save_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("untimed")]

LENGTH = 40 if ON_GPU else 4
REQUESTS = [ask("Once", max_tokens=LENGTH), ask("a", temperature=0.7, top_p=0.9, seed=5, max_tokens=LENGTH)]


@pytest.fixture(scope="module")
def engine(tiny, untimed):
    settings = {"device": DEVICE.type, "backend": "cuda", "kv_size": "8Mi", "max_tokens": 64}
    return assume_costs(build(tiny.target, tiny.draft, draft_quantization="none", **settings))


@pytest.fixture(scope="module")
def expected(tiny):
    return solo(build(tiny.target, backend="reference", kv_size="8Mi"), REQUESTS)


def variant(kernel, args, constants):
    """What Triton compiles a kernel anew for: constants, types, and whether a value is 1 or a multiple of 16."""
    facts = {}
    parameters = {parameter.name: parameter for parameter in triton.JITFunction(kernel.fn).params}
    for name, value in (dict(zip(kernel.arg_names, args, strict=False)) | constants).items():
        if isinstance(value, torch.Tensor):
            facts[name] = (value.dtype, value.storage_offset() * value.itemsize % 16 == 0)
        elif name not in parameters or parameters[name].is_constexpr or not isinstance(value, int):
            facts[name] = value
        elif name not in (kernel.kwargs["do_not_specialize"] or ()):
            facts[name] = (value == 1, value % 16 == 0)
    return kernel.fn.__name__, frozenset(facts.items())


def imitate_graphs(monkeypatch):
    """Has the interpreter go through the capture of a program's three smallest shapes, and replay none."""

    def capture(self, body, shapes, metadata, keep_alive):
        bodies = [partial(body, shape) for shape in shapes]
        capture_graphs(bodies[-3:], keep_alive)
        return bodies

    monkeypatch.setattr(DeviceInfo, "capture", capture)
    for name in ("graph_pool_handle", "current_stream", "stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    for name in ("take_stream", "release_stream"):
        monkeypatch.setattr(f"specfleet_engine.kernels.cuda.graphs.{name}", MagicMock())


@pytest.mark.skipif(ON_GPU, reason="on a GPU, Triton itself is asked what it compiles")
@pytest.mark.parametrize(
    ("family", "quantization"), [({"vocab_size": 1001}, "none"), (QWEN3_MOE | {"num_hidden_layers": 1}, "int8")]
)
def test_a_trace_has_every_variant_of_a_kernel_that_the_draft_then_launches(
    engine, tmp_path, monkeypatch, family, quantization
):
    loader = engine.draft_loader
    start = loader.read(loader.open(DraftChoice(save_model(tmp_path, **family), quantization=quantization)))
    model, cache, _ = loader.shards.loaded[max(loader.shards.loaded)]
    kernels = CudaKernels(DEVICE_INFO, 64, 1001)
    pages = cache.memory.clone()
    traced = set()

    def on_launch(kernel, grid, args, constants):
        assert all(value.is_meta for value in (*args, *constants.values()) if isinstance(value, torch.Tensor))
        traced.add(variant(kernel, args, constants))

    trace_launches(kernels, model, cache, on_launch, max_tokens=64, vocabulary=engine.tokenizer.size)
    assert torch.equal(cache.memory, pages)

    launched = set()
    launch = DeviceInfo.run

    def record(self, kernel, grid, args, constants):
        launched.add(variant(kernel, args, constants))
        launch(self, kernel, grid, args, constants)

    monkeypatch.setattr(DeviceInfo, "run", record)
    engine.set_draft(start())
    assert {"_attend", "_move_slots", "_find_cutoff"} <= {name for name, _ in launched}
    assert launched <= traced


def test_a_trace_of_a_shard_makes_no_collective_call(tiny):
    group = Collectives.__new__(Collectives)  # it is not connected, so any call would raise
    group.rank = 1
    group.size = 2
    config = read_config(Path(tiny.target))
    kernels = CudaKernels(DEVICE_INFO, 16, config.vocabulary)
    model = Llama(config, Weights(Path(tiny.target), torch.float32), kernels, process_group=group)
    memory = kernels.allocate(16 * kv_token_bytes(model.config, torch.float32))[None]
    cache = kv_cache(model.config, memory, torch.float32, 16, 64)
    names = set()
    trace_launches(kernels, model, cache, lambda kernel, *_: names.add(kernel.__name__), max_tokens=16, vocabulary=99)
    assert {"_attend", "_add_norm", "_chunk_top_k"} <= names


def test_pending_captures_run_in_order_until_their_budget_is_spent():
    done = []
    pending = PendingCaptures(clock=lambda: len(done))
    for index in range(6):
        pending.add(lambda index=index: done.append(index))
    assert not pending.run(budget_s=0) and done == [0]
    assert not pending.run(budget_s=3) and done == [0, 1, 2, 3]
    assert pending.run() and done == [0, 1, 2, 3, 4, 5]


@pytest.mark.gpu
def test_a_draft_of_a_new_shape_is_compiled_on_the_loading_thread(engine, expected, tmp_path, monkeypatch):
    run(engine, REQUESTS, adaptive(3))
    compiled = []
    loaded = []

    def note(events):
        return lambda name: events.append((threading.current_thread(), name))

    def on_compile(*, repr, **_):
        note(compiled)(repr)

    def on_load(module, function, name, *_):
        note(loaded)(name)

    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", on_compile)
    monkeypatch.setattr(triton.knobs.runtime, "kernel_load_start_hook", on_load)
    loader = engine.draft_loader
    folder = save_model(
        tmp_path, hidden_size=96, head_dim=16, intermediate_size=160, num_hidden_layers=1, vocab_size=1001
    )
    draft = loader.open(DraftChoice(folder, quantization="int8"))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(loader.read, draft)
        while wait([reading], timeout=0.5).not_done:
            assert run(engine, REQUESTS, fixed(3)) == expected
    engine.set_draft(reading.result()())
    for policy in (fixed(3), adaptive(4)):
        assert run(engine, REQUESTS, policy) == expected
    assert compiled and loaded
    assert [name for thread, name in compiled + loaded if thread is threading.current_thread()] == []


def test_steps_run_between_the_captures_of_a_new_draft(engine, expected, tiny, monkeypatch):
    if not ON_GPU:
        imitate_graphs(monkeypatch)
    loader = engine.draft_loader
    start = loader.read(loader.open(DraftChoice(tiny.target, quantization="none")), pause_s=0)
    calls = count(1)
    swapped_at = []

    def swap():
        if not swapped_at:
            call = next(calls)
            proposer = start()
            if proposer:
                engine.set_draft(proposer)
                swapped_at.append(call)

    while not swapped_at:
        assert run(engine, REQUESTS, fixed(1), swap) == expected
    assert swapped_at[0] > 3
    accepted = engine.stats.accepted_tokens
    assert run(engine, REQUESTS, fixed(3)) == expected
    assert engine.stats.accepted_tokens - accepted > LENGTH / 2
    assert engine.pool.free == engine.pool.pages


@pytest.mark.gpu
def test_replies_are_right_after_more_swaps_than_pytorch_has_streams(engine, expected, tiny):
    loader = engine.draft_loader
    for index in range(34):
        draft = loader.open(DraftChoice((tiny.draft, tiny.target)[index % 2], quantization="none"))
        engine.set_draft(loader.read(draft)())
        loader.release_standby()
    torch.cuda.empty_cache()
    assert run(engine, REQUESTS, fixed(3)) == expected


@pytest.mark.gpu
def test_no_capture_shares_a_stream_with_a_live_graph_or_with_pytorchs_pool():
    x = normal(16, 16384, dtype=torch.bfloat16)  # so long a product is split, and summed in cuBLAS's workspace
    weight = normal(64, 16384, dtype=torch.bfloat16, seed=1)
    out = torch.empty(16, 64, device=DEVICE)
    streams = []

    def capture():
        def body():
            used.add(torch.cuda.current_stream().cuda_stream)
            DEVICE_INFO.gemm(x, weight, out)

        used = set()
        (replay,) = capture_graphs([body], None)
        streams.extend(used)
        return replay

    gc.collect()
    replay = capture()
    replay()
    before = out.clone()
    for _ in range(40):
        capture()()
        torch.cuda.synchronize()
    torch.cuda.empty_cache()
    out.zero_()
    replay()
    torch.testing.assert_close(out, before)
    assert streams[0] not in streams[1:]
    assert len(set(streams)) < 8, "the stream of a freed graph is used again"
    assert not set(streams) & {torch.cuda.Stream().cuda_stream for _ in range(64)}

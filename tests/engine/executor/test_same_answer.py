"""Several ranks over gloo give the tokens of one rank. Starting ranks is slow, so each test checks many things."""

import gc
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

from specfleet_api.generation import Chat, Message
from specfleet_api.settings import DraftChoice, EngineSettings, StartupError
from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.core.build import load_engine
from specfleet_engine.distributed.channel import RankLost
from specfleet_engine.executor.leader import Leader
from specfleet_engine.kernels.reference import ReferenceKernels
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.kv_sizes import kv_token_bytes
from specfleet_engine.models.llama import Llama
from tests.support.costs import assume_costs
from tests.support.engine import LOOP, PLAIN, adaptive, ask, build, fixed, forked, oracle_greedy, run, solo, watch_trees
from tests.support.kernels import MetaProcessGroup, full_only
from tests.support.kv import push_out
from tests.support.swaps import acceptance_of, idle_swap, in_mid_reply, learned
from tests.support.tiny_models import MIXTRAL, QWEN2, QWEN3_MOE, save_model, window

pytestmark = pytest.mark.slow

MIXED = [ask("Once upon a time"), ask(LOOP, 0.7, top_p=0.9, seed=-2), ask("a", 1.5, top_k=10, seed=3)]


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "ranks", "backend"),
    [(MIXTRAL, 2, "cpu"), (QWEN3_MOE, 2, "reference"), full_only(QWEN3_MOE | {"tie_word_embeddings": True}, 4, "cpu")],
    ids=["mixtral", "qwen3_moe", "more ranks than KV heads"],
)
def test_a_sharded_mixture_with_a_sharded_draft(tmp_path, family, ranks, backend):
    target = save_model(tmp_path / "target", **family)
    draft = save_model(tmp_path / "draft", noise=0.003, **family)
    expected = solo(build(target, kv_size="8Mi"), MIXED)
    engine = assume_costs(build(target, draft, kv_size="8Mi", tensor_parallel=ranks, backend=backend, max_tokens=128))
    trees = watch_trees(engine)
    for policy in (PLAIN, fixed(4), adaptive()):
        assert run(engine, MIXED, policy) == expected
    assert any(map(forked, trees)) and engine.stats.hits > 0.5 * engine.stats.trials > 0
    assert engine.speculator.draft.runner.token_bytes == kv_token_bytes(read_config(Path(draft)), torch.float32) // 2


def test_biases_are_sharded_and_a_window_slides_on_every_rank(tmp_path):
    """Two ranks hold each KV head."""
    model = save_model(tmp_path, **QWEN2 | window(9), head_dim=32)
    prompt = list(range(40, 70))
    engine = assume_costs(build(model, model, kv_size="8Mi", tensor_parallel=4, backend="cpu", max_tokens=32))
    assert run(engine, [ask(tuple(prompt), max_tokens=20)], adaptive())[0].tokens == oracle_greedy(model, prompt, 20)
    assert engine.stats.accepted_tokens > 10


@pytest.mark.full
def test_a_draft_whose_heads_do_not_divide_runs_whole_on_the_first_rank_and_swaps_with_one_that_does(tmp_path, tiny):
    draft = save_model(tmp_path / "odd", num_attention_heads=3, num_key_value_heads=3, head_dim=32, hidden_size=96)
    engine = assume_costs(build(tiny.target, draft, kv_size="8Mi", tensor_parallel=2, max_tokens=64))
    expected = solo(build(tiny.target, kv_size="8Mi"), MIXED)
    assert run(engine, MIXED, fixed(3)) == expected
    assert engine.stats.trials > 0
    assert engine.speculator.draft.runner.token_bytes == kv_token_bytes(read_config(Path(draft)), torch.float32)

    whole = DraftChoice(draft)
    perfect = learned(tmp_path, tiny.target, 1)
    turns = [perfect, whole, perfect, DraftChoice(tiny.draft), whole, perfect]
    with idle_swap(engine, whole, store_location=str(tmp_path)) as swap:
        assert run(engine, MIXED, fixed(3), in_mid_reply(swap, turns)) == expected
    assert engine.speculator.draft.runner.sharded and acceptance_of(engine) == 1


@pytest.mark.full
@pytest.mark.large
def test_smollm2_with_a_draft_whose_heads_do_not_divide():
    model = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    draft = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = Chat((Message("user", "Write a Python function that reverses a list."),))
    requests = [ask(chat, max_tokens=24), ask(chat, temperature=0.8, seed=7, max_tokens=24)]
    expected = run(build(model, max_model_len=128, max_tokens=64), requests, PLAIN)
    gc.collect()
    engine = assume_costs(build(model, draft, max_model_len=128, max_tokens=64, tensor_parallel=2), free_tokens=8)
    assert run(engine, requests, adaptive()) == expected
    assert engine.stats.hits > 0.5 * engine.stats.trials > 0
    assert engine.speculator.draft.runner.token_bytes == kv_token_bytes(read_config(fetch(draft)), torch.float32)


@pytest.mark.full
def test_the_host_tier_eviction_preemption_and_a_quantised_cache(tiny):
    options = {"eviction": "H2O", "kv_budget": 64, "host_offload": "1Mi", "max_model_len": 192, "kv_dtype": "int8"}
    requests = [ask(f"{start} " * 15, max_tokens=80) for start in range(4)]
    results = []
    for ranks in (1, 2):
        size = f"{36 // ranks}Ki"  # the same number of pages
        # An int8 shard has its own scales. Other draft tokens would move the steps at which tokens are evicted.
        engine = build(
            tiny.target, tiny.draft, tensor_parallel=ranks, kv_size=size, draft_quantization="none", **options
        )
        replies = run(engine, requests, fixed(2))
        push_out(engine)
        results.append(replies + run(engine, requests[:1]))
        assert engine.stats.swapped_in and engine.stats.evicted_tokens > 40 and engine.stats.preemptions
    assert results[0] == results[1]


def test_workers_end_with_their_engine(tiny):
    before = set(psutil.Process().children())
    engine = build(tiny.target, tensor_parallel=2, kv_size="8Mi")
    (worker,) = set(psutil.Process().children()) - before
    del engine
    gc.collect()
    assert not worker.is_running()


def test_a_frozen_worker_is_given_up(tiny):
    settings = EngineSettings(tiny.target, device="cpu", tensor_parallel=2, kv_size="8Mi")
    leader = Leader(settings, heartbeat_timeout_s=5)
    try:
        engine = load_engine(settings, leader=leader)
        os.kill(leader.children[0].pid, signal.SIGSTOP)
        assert "rank 1 on 127.0.0.1 has been silent" in str(leader.lost.result(timeout=60))
        with pytest.raises(RankLost):
            run(engine, MIXED)
    finally:
        leader.close()


def test_a_rank_reads_only_its_shard(tmp_path):
    folder = Path(save_model(tmp_path, vocab_size=320, **MIXTRAL | {"intermediate_size": 128}))
    config = read_config(folder)
    sizes = {1: {}, 2: {}}

    for ranks, read in sizes.items():

        class Counted(Weights):
            def _read(self, name, shape, where, read=read):
                tensor = super()._read(name, shape, where)
                read[name] = tensor.numel()
                return tensor

        process_group = MetaProcessGroup(2, rank=1) if ranks > 1 else None
        Llama(
            config, Counted(folder, torch.float32), ReferenceKernels(torch.device("cpu")), process_group=process_group
        )
    for name, whole in sizes[1].items():
        assert sizes[2][name] == (whole if any(word in name for word in ("norm", "embed", ".gate.")) else whole // 2)


@pytest.mark.parametrize(("model", "sizes"), [("135M", "1, 3, 9"), ("360M", "1, 5, 15")])
def test_a_size_that_does_not_divide_the_heads_is_refused_with_those_that_would(model, sizes):
    with pytest.raises(StartupError, match=f"size of 2 does not divide .* the sizes that would are {sizes}$"):
        build(f"HuggingFaceTB/SmolLM2-{model}-Instruct", tensor_parallel=2)

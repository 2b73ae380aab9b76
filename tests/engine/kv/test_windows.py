"""Layers with a sliding window give back the pages behind it. Every page that is free holds NaN."""

import pytest

from specfleet_api.settings import DraftChoice, DraftQuantization, EngineSettings, StartupError
from specfleet_engine.kernels.cpu.backend import CpuKernels
from specfleet_engine.kernels.kv_layout import KvLayout
from specfleet_engine.kv.pool import PageSalt, count_pages
from specfleet_engine.speculation.remote.protocol import DraftRequest, RequestKind, SequenceDelta, SequenceInit
from specfleet_engine.speculation.remote.worker import DraftWorker
from tests.support.costs import assume_costs
from tests.support.engine import (
    PLAIN,
    adaptive,
    ask,
    build,
    choices,
    fixed,
    forked,
    oracle_greedy,
    oracle_logits,
    run,
    solo,
    stream,
    submit,
    watch_trees,
)
from tests.support.kernels import full_only, some_tokens
from tests.support.kv import PAGE_BYTES, pages_in_use, poison_free_pages, push_out, watch_target
from tests.support.swaps import change, idle_swap
from tests.support.tiny_models import GEMMA3, GPT_OSS, MISTRAL, save_model

FAMILIES = {
    "Mistral": MISTRAL,
    "a window of one": MISTRAL | {"sliding_window": 1},
    "gpt-oss": GPT_OSS,
    # Five groups of two layers, the first of them full and the last with room to spare.
    "Gemma 3": GEMMA3 | {"num_hidden_layers": 9, "sliding_window_pattern": 4, "tie_word_embeddings": False},
}
PROMPT = tuple(some_tokens(150))
LAYER_PAGE_BYTES = PAGE_BYTES
"""Of one layer of the tiny Gemma 3 or gpt-oss."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: save_model(tmp_path_factory.mktemp("windows"), **family) for name, family in FAMILIES.items()}


@pytest.fixture(params=["Mistral", "Gemma 3"])
def model(request, models):
    return models[request.param]


@pytest.fixture
def gemma(models):
    return models["Gemma 3"]


def serve(model, draft=None, **settings):
    usual = {"kv_size": "4Mi", "max_tokens": 32, "draft_quantization": "none"}
    return poison_free_pages(assume_costs(build(model, draft, **usual | settings)))


def keeping_every_page(model, monkeypatch, **settings):
    """An engine whose windows only mask, with all layers in each page."""
    with monkeypatch.context() as patch:
        patch.setattr(KvLayout, "choose", lambda _, layer_bytes, *__: KvLayout.single(layer_bytes))
        return serve(model, **settings)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", FAMILIES)
def test_chunks_and_trees_past_the_window_give_transformers_tokens(models, name, backend):
    """The model is its own draft, so a wrong key in the draft's pages would show as a miss."""
    engine = serve(models[name], models[name], backend=backend)
    trees = watch_trees(engine)
    prompts = [PROMPT, PROMPT[:3]]
    replies = run(engine, [ask(prompt, max_tokens=50) for prompt in prompts], adaptive(4, lookup=False))
    for prompt, reply in zip(prompts, replies, strict=True):  # `generate` fails at a window of one
        logits = oracle_logits(models[name], [*prompt, *reply.tokens[:-1]])
        assert list(reply.tokens) == logits[-50:].argmax(1).tolist()
    assert any(map(forked, trees)) and engine.stats.hits == engine.stats.trials > 50
    assert not pages_in_use(engine)


@pytest.mark.parametrize(("name", "pages"), [("Mistral", 3), ("gpt-oss", 26 + 3), ("Gemma 3", 26 + 4 * 3)])
def test_a_reply_holds_its_full_layers_and_one_window_in_the_target_and_in_the_draft(models, name, pages):
    engine = serve(models[name], models[name])
    engine.set_policy(fixed(1))
    sequence = submit(engine, ask(PROMPT, max_tokens=300), "0")
    while len(sequence.tokens) < 25 * 16 + 4:
        engine.step()
    slack = sequence.kv.groups
    assert pages <= count_pages([sequence.kv]) <= pages + slack
    assert pages <= count_pages(engine.pool.reclaimable_tables) <= pages + slack
    assert engine.stats.kv_usage == pytest.approx(pages_in_use(engine) / engine.pool.pages)


def test_a_prompt_far_longer_than_the_pool_is_read_by_the_target_and_by_the_draft(models, monkeypatch):
    monkeypatch.setattr(CpuKernels, "prefill_tokens", 16)
    model = models["Mistral"]
    engine = serve(model, model, kv_size=str(28 * PAGE_BYTES))
    prompt = tuple(some_tokens(1500))
    assert run(engine, [ask(prompt)], fixed(3))[0].tokens == oracle_greedy(model, prompt, 40)
    assert engine.stats.hits == engine.stats.trials > 10 and not engine.stats.preemptions


def test_the_smallest_pool_that_is_accepted_serves_the_longest_request(gemma):
    pages = 32 + 4 * (2 + 2 + 2)  # Each window takes two blocks, two of slack, and two for a pass.
    with pytest.raises(StartupError, match=r"cannot hold one request of 512 tokens, .* with its sliding window"):
        serve(gemma, kv_size=str((pages - 1) * 2 * LAYER_PAGE_BYTES), max_model_len=512)
    engine = serve(gemma, gemma, kv_size=str(pages * 2 * LAYER_PAGE_BYTES), max_model_len=512)
    prompt = tuple(some_tokens(480))
    assert run(engine, [ask(prompt, max_tokens=32)], fixed(3))[0].tokens == oracle_greedy(gemma, prompt, 32)
    assert not engine.stats.preemptions and engine.stats.kv_tokens >= 512


def test_the_same_pool_runs_four_times_the_requests_of_gemmas_pattern(tmp_path, monkeypatch):
    model = save_model(
        tmp_path, **GEMMA3 | {"num_hidden_layers": 6, "sliding_window_pattern": 6, "tie_word_embeddings": False}
    )
    settings = {"kv_size": str(6 * 140 * LAYER_PAGE_BYTES), "max_model_len": 1100, "max_tokens": 256}
    requests = [ask(tuple(some_tokens(1000, seed)), max_tokens=50) for seed in range(10)]
    results = []
    for engine in (keeping_every_page(model, monkeypatch, **settings), serve(model, **settings)):
        running = []
        replies = run(engine, requests, PLAIN, lambda seen=running, stats=engine.stats: seen.append(stats.running))
        results.append((replies, max(running), engine.stats.preemptions))
    assert results == [(results[0][0], 2, 0), (results[0][0], 8, 0)]


def test_a_system_prompt_longer_than_the_window_is_a_hit_and_so_is_a_next_turn(model):
    engine = serve(model)
    first = PROMPT + tuple(some_tokens(100, seed=1))
    (reply,) = run(engine, [ask(first)])
    for prompt, cached_tokens in (((*PROMPT, 7, 8), 144), ((*first, *reply.tokens, 7), 288)):
        (chunks,) = stream(engine, [ask(prompt, max_tokens=1)])
        assert (chunks[0].cached_tokens, chunks[0].token_ids) == (cached_tokens, oracle_greedy(model, prompt, 1))


def test_a_system_prompt_stays_a_hit_while_long_replies_turn_the_pool_over(gemma):
    engine = serve(gemma, kv_size=str(100 * 2 * LAYER_PAGE_BYTES), max_model_len=700)
    run(engine, [ask(PROMPT, max_tokens=1)], PLAIN)
    for seed in (1, 2):
        (chunks,) = stream(engine, [ask(PROMPT + tuple(some_tokens(400, seed)))])
        assert chunks[0].cached_tokens == 144


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("length", [144, 145, 150])
def test_choices_share_a_prompt_that_is_longer_than_the_window(model, prefix_caching, length):
    engine = serve(model, prefix_caching=prefix_caching)
    requests = choices(ask(PROMPT[:length], 1, 20, seed=1), 3)
    expected = solo(engine, requests)
    push_out(engine)
    computed = watch_target(engine)
    assert run(engine, requests) == expected
    assert computed.count(length - 2) == 1


@pytest.mark.parametrize("settings", [{}, full_only({"prefix_caching": False}), {"host_offload": "2Mi"}], ids=str)
def test_preempted_requests_give_transformers_tokens(gemma, settings):
    engine = serve(gemma, gemma, kv_size=str(50 * 2 * LAYER_PAGE_BYTES), max_model_len=200, **settings)
    computed = watch_target(engine)
    prompts = [tuple(some_tokens(20, seed)) for seed in range(3)]
    replies = run(engine, [ask(prompt, max_tokens=130) for prompt in prompts], fixed(3))
    assert [reply.tokens for reply in replies] == [oracle_greedy(gemma, prompt, 130) for prompt in prompts]
    assert engine.stats.preemptions and (computed.count(0) == 3) == ("host_offload" in settings)


@pytest.mark.parametrize("backend", [full_only("reference"), "cpu"])
@pytest.mark.parametrize(
    "settings",
    [{"kv_dtype": "int8"}, {"kv_dtype": "fp4", "full_precision_layers": "0,3,-1"}, {"host_offload_dtype": "int8"}],
    ids=str,
)
def test_quantised_pages_and_the_host_tier_give_what_an_engine_that_keeps_every_page_gives(
    gemma, monkeypatch, backend, settings
):
    settings = settings | {"backend": backend, "host_offload": "4Mi", "kv_size": "2Mi", "max_model_len": 200}
    results = []
    for engine in (keeping_every_page(gemma, monkeypatch, draft=gemma, **settings), serve(gemma, gemma, **settings)):
        replies = run(engine, [ask(PROMPT, max_tokens=12)], adaptive(3))
        push_out(engine)
        results.append((replies + run(engine, [ask(PROMPT, max_tokens=12)]), engine.stats.prefix_hits))
    assert results[0] == results[1]
    windows = engine.runner._cache.layout.windows
    assert engine.stats.swapped_in == sum(2 if window else 9 for window in windows) < 9 * len(windows)


def test_a_draft_with_other_groups_can_be_swapped_in(models, gemma, tmp_path):
    engine = serve(gemma, models["Mistral"])
    expected = oracle_greedy(gemma, PROMPT, 40)
    assert run(engine, [ask(PROMPT)], fixed(3))[0].tokens == expected
    misses = engine.stats.trials - engine.stats.hits
    with idle_swap(engine) as swap:
        assert not change(swap, DraftChoice(gemma, quantization="none"))
    assert run(engine, [ask(PROMPT)])[0].tokens == expected
    assert engine.stats.trials - engine.stats.hits == misses > 0 and engine.stats.hits > 25


@pytest.mark.full
def test_two_ranks_give_back_the_same_pages_and_fetch_them_from_their_host_tiers(gemma):
    engine = serve(gemma, gemma, tensor_parallel=2, host_offload="4Mi", kv_size="1Mi", max_model_len=200)
    expected = oracle_greedy(gemma, PROMPT, 20)
    for _ in range(2):
        replies = run(engine, choices(ask(PROMPT, max_tokens=20), 2), adaptive(3, lookup=False))
        assert [reply.tokens for reply in replies] == [expected] * 2
        push_out(engine)
    assert engine.stats.swapped_in == 9 + 4 * 2 and engine.stats.hits == engine.stats.trials > 0


def test_a_draft_worker_gives_back_pages_and_still_predicts_its_own_tokens(gemma):
    settings = EngineSettings(gemma, device="cpu", threads=1, dtype="float32", kv_size="4Mi", max_model_len=256)
    worker = DraftWorker.load(settings, DraftQuantization.NONE)
    text = (*PROMPT, *oracle_greedy(gemma, PROMPT, 60))
    init = SequenceInit(ask("").sampling, len(PROMPT), PageSalt(""))
    worker.add("engine", DraftRequest(0, RequestKind.PREFILL, [SequenceDelta(1, PROMPT, init, 0, 1)]), 0)
    while worker.busy:
        worker.step()
    sent = len(PROMPT)
    for length in (150, 160, 160, 161, 176, 176, 200):  # One that is asked twice computes its last token again.
        delta = SequenceDelta(1, text[sent:length], None, depth=3, acceptance=1)
        sent = length
        worker.add("engine", DraftRequest(length, RequestKind.DRAFT, [delta]), 0)
        ((_, response),) = worker.step()
        assert tuple(node.top_k.tokens[0] for node in response.trees[0]) == text[length : length + 3]
    assert worker.pool.pages - worker.pool.free == 13 + 4 * 3

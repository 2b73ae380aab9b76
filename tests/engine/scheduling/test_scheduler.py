"""Batching, the pool and what the engine counts."""

import pickle
from dataclasses import replace

import pytest

from specfleet_api.generation import Chat, InvalidRequest, Request
from specfleet_api.policy import Mode, Policy
from specfleet_engine.kernels.cpu.backend import CpuKernels
from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.kv.pool import PagePool, PageTable
from specfleet_engine.speculation.proposers.probe import PROBE_TOKENS
from tests.support.engine import LOOP, PLAIN, ask, build, fixed, run, solo, stream, submit

TOKEN_BYTES = 2 * 2 * 2 * 16 * 4


def cramped(tiny, tokens, **settings):
    return build(tiny.target, tiny.draft, max_model_len=128, kv_size=str(tokens * TOKEN_BYTES), **settings)


@pytest.mark.parametrize("policy", [PLAIN, fixed(4)])
def test_eight_requests_in_a_pool_for_two_each_equal_their_solo_run(tiny, engine, policy):
    small = cramped(tiny, 256)
    requests = [ask(f"prompt {index}", temperature=1, seed=index, max_tokens=120) for index in range(8)]
    assert run(small, requests, policy) == solo(engine, requests)
    assert small.stats.preemptions > 0
    assert (small.stats.prompt_tokens, small.stats.generation_tokens, small.stats.kv_usage) == (64, 960, 0)


def test_the_drafts_pages_go_to_requests_before_anyone_is_preempted(tiny):
    small = cramped(tiny, 256)
    draft_tables = []
    run(
        small,
        [ask("12345678", max_tokens=120)] * 2,
        fixed(4),
        lambda: draft_tables.append(len(small.pool.reclaimable_tables)),
    )
    assert (max(draft_tables), draft_tables[-2], small.stats.preemptions) == (2, 0, 0)


def test_a_long_prompt_is_computed_in_chunks_while_others_keep_decoding(tiny, engine):
    narrow = build(tiny.target, max_tokens=16)
    narrow.set_policy(PLAIN)
    short = submit(narrow, ask("a", max_tokens=100), "short")
    narrow.step()
    long = submit(narrow, ask(LOOP), "long")
    for step in range(1, 6):
        assert [chunk.request_id for chunk in narrow.step()] == ["short"]
        assert (short.output_tokens, long.kv.computed) == (1 + step, 15 * step)
    while narrow.busy:
        narrow.step()
    assert tuple(long.tokens[long.prompt_tokens :]) == solo(engine, [ask(LOOP)])[0].tokens


def test_max_sequences_bounds_the_batch_and_the_rest_wait_in_order(tiny):
    engine = build(tiny.target, max_sequences=2)
    for index in range(5):
        submit(engine, ask("a", max_tokens=2), str(index))
    steps = [([chunk.request_id for chunk in engine.step()], engine.stats.waiting) for _ in range(6)]
    assert steps[::2] == [(["0", "1"], 3), (["2", "3"], 1), (["4"], 0)]


def test_an_aborted_request_gives_back_every_page_running_or_waiting(tiny):
    engine = cramped(tiny, 512, max_sequences=1)
    engine.set_policy(fixed(4))
    submit(engine, ask("running"), "running")
    submit(engine, ask("waiting"), "waiting")
    engine.step(), engine.step()
    assert (engine.stats.running, engine.stats.waiting, len(engine.pool.reclaimable_tables)) == (1, 1, 1)
    for name in ("waiting", "running", "running", "unknown"):
        engine.abort(name)
    assert (engine.busy, engine.step(), engine.pool.free) == (False, [], engine.pool.pages)


def test_prompts_around_a_page_boundary_return_the_pool_to_full(engine):
    run(engine, [ask("x" * length, max_tokens=3) for length in (15, 16, 17)] * 200, fixed(4))
    assert (engine.pool.free, engine.pool.reclaimable_tables) == (engine.pool.pages, {})


def test_fallback_frees_the_drafts_pages_and_recovery_keeps_acceptance(tiny):
    engine = build(tiny.target, tiny.target, draft_quantization="none", mode=Mode.FIXED)
    sequence = submit(engine, ask(LOOP, temperature=1, max_tokens=60), "a")
    engine.step(), engine.step()
    assert engine.pool.reclaimable_tables
    engine.set_policy(fixed(0))
    assert engine.pool.pages - engine.pool.free == len(sequence.kv.pages)
    assert [len(engine.step()[0].token_ids) for _ in range(5)] == [1] * 5
    engine.set_policy(fixed(6))
    assert [len(engine.step()[0].token_ids) for _ in range(5)] == [7] * 5
    assert engine.stats.hits == engine.stats.trials == engine.stats.accepted_tokens == 34
    assert engine.stats.accepted_per_position[:7] == [6, 6, 6, 6, 5, 5, 0]


def test_acceptance_does_not_fall_as_k_grows(tiny):
    rates = []
    for k in (1, 8):
        engine = build(tiny.target, tiny.draft)
        run(engine, [ask(f"prompt {index}", max_tokens=100) for index in range(20)], fixed(k))
        rates.append(engine.stats.hits / engine.stats.trials)
    assert 0.5 < rates[0] < 0.95
    assert rates[1] == pytest.approx(rates[0], abs=0.04)


def test_a_request_does_not_count_as_waiting_while_its_prompt_is_computed(tiny):
    engine = build(tiny.target)
    seen = []
    stats = engine.stats
    verify = engine.verifier.verify
    engine.verifier.verify = lambda *step: (
        seen.append((stats.running, stats.waiting, stats.kv_usage > 0)) or verify(*step)
    )
    run(engine, [ask("Once", max_tokens=1)])
    assert seen == [(1, 0, True)]


@pytest.mark.parametrize(("draft", "low", "high"), [("target", 1, 1), ("useless_draft", 0, 0.25)])
def test_a_probe_measures_a_draft_in_fallback_in_bursts(tiny, draft, low, high):
    engine = build(tiny.target, getattr(tiny, draft), draft_quantization="none")
    now = [0]
    engine.speculator.draft.probe_timer.clock = lambda: now[0]
    request = [ask("Once", temperature=0.3, seed=1, max_tokens=100)]
    run(engine, request * 8, Policy(Mode.ADAPTIVE, 0))  # a burst is shorter until replies are known to be long
    assert engine.stats.trials == 0
    run(engine, request * 2, Policy(Mode.ADAPTIVE, 0, probe=True))
    assert engine.stats.trials == PROBE_TOKENS
    now[0] = 30
    run(engine, request)
    assert engine.stats.trials == 2 * PROBE_TOKENS
    assert low <= engine.stats.hits / engine.stats.trials <= high


def test_a_probe_does_not_hold_up_a_first_token(tiny):
    engine = build(tiny.target, tiny.draft, max_tokens=32)
    submit(engine, ask("Once", max_tokens=100), "early")
    engine.set_policy(Policy(Mode.ADAPTIVE, 0, lookup=False))
    for _ in range(40):
        engine.step()
    late = submit(engine, ask("x" * 100), "late")
    engine.set_policy(Policy(Mode.ADAPTIVE, 0, lookup=False, probe=True))
    while not late.output_tokens:
        engine.step()
    assert engine.stats.trials == 0
    engine.step()
    assert engine.stats.trials > 0


@pytest.mark.parametrize(
    ("request_", "param", "message"),
    [
        (ask(""), "prompt", "empty"),
        (ask(()), "prompt", "empty"),
        (ask(Chat(())), "messages", "at least one"),
        (ask("x" * 2048), "prompt", "2048 tokens"),
        (ask("x" * 4_000_000), "prompt", "maximum context length is 2048"),
        (ask((1, 258)), "prompt", "258"),
        (ask("\ud800"), "prompt", "Unicode"),
        (ask("a", generated=(-1,)), "generated", "-1"),
        (ask("a", generated=(4, 5), max_tokens=2), "generated", "already ends"),
        (Request("a", "a", fingerprint="other"), "fingerprint", "another model"),
    ],
)
def test_a_bad_request_is_refused_naming_the_field(engine, request_, param, message):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        engine.prepare(request_)
    assert refusal.value.param == param


def test_draft_pages_are_reclaimed_only_if_that_is_enough():
    pool = PagePool(4)
    own = PageTable(pool, 16)
    older = PageTable(pool, 32, reclaimable=True)
    younger = PageTable(pool, 32, reclaimable=True)
    assert own.grow(17) and older.grow(32) and younger.grow(1) and not own.grow(33)
    assert not pool.make_room(3)
    assert pool.free == 0
    assert pool.make_room(1)
    assert (len(older.pages), len(younger.pages), pool.free) == (1, 0, 1)


@pytest.mark.parametrize("max_tokens", [28, 512])
def test_no_pass_scores_more_rows_than_the_back_end_has_logits_for(tiny, max_tokens, monkeypatch):
    monkeypatch.setattr(CpuKernels, "max_scored_rows", 24)
    engine = build(tiny.target, tiny.draft, max_sequences=8, max_tokens=max_tokens)
    scored = []
    for runner in (engine.runner, engine.speculator.draft.runner):
        runner.logits = lambda batch, logits=runner.logits: scored.append(len(batch.sampling)) or logits(batch)
    requests = [
        ask("x" * (70 if index > 5 else 1), max_tokens=40, logprobs=0, prompt_logprobs=index > 5) for index in range(8)
    ]
    replies = stream(engine, requests, fixed(8))
    assert max(scored) == 24
    assert [len(chunks[0].prompt_logprobs) for chunks in replies[5:]] == [0] + [replies[7][0].prompt_tokens] * 2


def test_a_draft_whose_pages_are_reclaimed_between_its_pass_and_the_commit_keeps_nothing(tiny):
    engine = build(tiny.target, tiny.target, draft_quantization="none")
    requests = [ask("Once upon a time")]
    expected = run(engine, requests)
    commit = engine.scheduler.commit

    def reclaim_and_commit(*step):
        for table in list(engine.pool.reclaimable_tables):
            table.truncate(0)
        return commit(*step)

    engine.scheduler.commit = reclaim_and_commit
    assert run(engine, requests, fixed(4), lambda: check_tables(engine)) == expected


def check_tables(engine):
    assert all(table.computed <= table.slots for table in engine.speculator.draft.cache.tables.values())


def test_each_sequences_adapter_slot_reaches_the_pass_and_other_ranks(tiny):
    engine = build(tiny.target)
    passes = []
    logits = engine.runner.logits

    def without_adapters(batch):
        passes.append(pickle.loads(pickle.dumps(batch)))
        return logits(replace(batch, adapters=None))

    engine.runner.logits = without_adapters
    submit(engine, ask("a", max_tokens=2), "base")
    submit(engine, ask("b", max_tokens=1), "adapted").adapter_slot = 3
    engine.step(), engine.step()
    assert [each.adapter for each in ForwardBatch.of(list(passes[0]))] == [0, 3]
    assert passes[1].adapters is None

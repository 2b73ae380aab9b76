"""K, the draft, the batch and the pool do not change a reply."""

import itertools
import random

import numpy as np
import pytest

from specfleet_api.generation import Chat, Message
from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.speculation.proposer import Proposer
from tests.support.costs import assume_costs
from tests.support.engine import (
    LOOP,
    MIXED,
    PLAIN,
    adaptive,
    ask,
    build,
    fixed,
    forked,
    join,
    oracle_greedy,
    run,
    solo,
    stream,
    watch_trees,
)
from tests.support.tiny_models import VOCAB, save_model

POLICIES = [*map(fixed, (0, 1, 2, 4, 8, 16)), adaptive(lookup=False), adaptive(8), adaptive(0, probe=True)]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_greedy_equals_transformers_and_seeded_is_the_same_at_every_k_alone_or_in_a_batch(tiny, backend):
    engine = assume_costs(build(tiny.target, tiny.draft, backend=backend))
    expected = solo(engine, MIXED)
    trees = watch_trees(engine)
    for request, reply in zip(MIXED[:2], expected, strict=False):
        assert reply.tokens == oracle_greedy(tiny.target, engine.tokenizer.encode(request.prompt), len(reply.tokens))
    for policy in POLICIES:
        assert solo(engine, MIXED, policy) == expected
        assert run(engine, [*MIXED, ask("unseeded", temperature=1)], policy)[:-1] == expected
    assert engine.stats.accepted_per_position[3] > 0
    assert any(map(forked, trees))


@pytest.mark.slow
@pytest.mark.full
def test_smollm2_greedy_equals_transformers_and_seeded_is_the_same_at_every_k():
    model = str(fetch("HuggingFaceTB/SmolLM2-360M-Instruct"))
    engine = assume_costs(build(model, "HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=512))
    chat = Chat((Message("user", "Write a Python function that reverses a list."),))
    requests = [ask(chat, max_tokens=24), ask(chat, temperature=0.8, seed=7, max_tokens=24), ask(LOOP, max_tokens=24)]
    expected = solo(engine, requests)
    assert expected[0].tokens == oracle_greedy(model, engine.tokenizer.encode(chat), 24)
    for policy in (adaptive(), fixed(1), fixed(5)):
        assert run(engine, requests, policy) == expected
    assert solo(engine, requests, adaptive(lookup=False)) == expected
    assert engine.stats.hits > 0.5 * engine.stats.trials > 0


def test_a_useless_draft_changes_nothing(tiny, engine):
    assert run(build(tiny.target, tiny.useless_draft), MIXED, fixed(4)) == solo(engine, MIXED)


def test_k_changes_while_requests_run(engine):
    policies = itertools.cycle([fixed(4), fixed(0), fixed(0), fixed(16), PLAIN, *POLICIES[-2:], fixed(1)])
    assert run(engine, MIXED, between_steps=lambda: engine.set_policy(next(policies))) == solo(engine, MIXED)


def test_forked_trees_from_any_proposer_change_nothing(engine, monkeypatch):
    expected = solo(engine, MIXED)

    class Forks(Proposer):
        """Hides the true continuation behind wrong branches, so that every accepted node has to be moved."""

        def propose(self, sizer):
            forest = sizer.forest
            for root in sizer.speculating:
                sequence = sizer.sequences[root]
                node = root
                for token in expected[int(sequence.id)].tokens[sequence.output_tokens :][: min(4, sequence.max_depth)]:
                    forest.add(forest.add(node, (token + 1) % VOCAB, 1), token, 1)
                    node = forest.add(node, token, 0.9)
            return False

    def record_paths(batch, result):
        offsets = result.trees.offsets[result.paths.rows]
        walked.extend(path.tolist() for path in np.split(offsets, result.paths.lengths.cumsum()))
        return commit(batch, result)

    walked = []
    commit = engine.scheduler.commit
    monkeypatch.setattr(engine.scheduler, "commit", record_paths)
    engine.set_policy(fixed(12))
    monkeypatch.setattr(engine.speculator, "proposers", [Forks()])
    assert run(engine, MIXED) == expected
    assert [0, 3, 6, 9, 12] in walked


def test_twenty_unseeded_requests_differ(engine):
    assert len(set(run(engine, [ask("a", temperature=1)] * 20, fixed(4)))) == 20


def test_nothing_follows_an_end_token_accepted_in_mid_run(engine):
    requests = [ask("a", temperature=2, seed=seed, ignore_eos=False, max_tokens=200) for seed in range(30)]
    replies = run(engine, requests, fixed(8))
    assert replies == run(engine, requests, PLAIN)
    ended = [reply for reply in replies if reply.finish_reason == "stop"]
    assert len(ended) > 5
    assert all(reply.tokens.index(0) + 1 == len(reply.tokens) == reply.completion_tokens for reply in ended)


@pytest.mark.parametrize("policy", [fixed(8), adaptive()])
def test_stop_strings_and_max_tokens_cut_a_run_where_plain_does(engine, policy):
    whole = solo(engine, [ask(LOOP, max_tokens=12)])[0].text
    stop = [char for char in whole if char.isascii()][-2]
    requests = [ask(LOOP, max_tokens=count, stop=(stop,)) for count in range(1, 13)]
    replies = solo(engine, requests, policy)
    assert replies == solo(engine, requests)
    assert (replies[0].finish_reason, replies[-1].finish_reason) == ("length", "stop")
    assert replies[-1].text == whole[: whole.index(stop)]


@pytest.mark.parametrize("policy", [PLAIN, fixed(4)])
def test_a_request_resumes_from_any_chunk(engine, policy):
    settings = {"temperature": 1, "seed": 5, "stop": ("e!", "a!", "t!", " !")}
    chunks = stream(engine, [ask("Once", **settings)], policy)[0]
    whole = join(chunks)
    for count in range(1, len(chunks)):
        sent = join(chunks[:count])
        rest = run(engine, [ask("Once", generated=sent.tokens, **settings)], fixed(3))[0]
        assert rest._replace(tokens=sent.tokens + rest.tokens, text=sent.text + rest.text) == whole


@pytest.mark.parametrize(("target_size", "draft_size"), [(VOCAB + 200, VOCAB), (VOCAB, VOCAB + 200)])
def test_padded_embeddings_load_and_no_padding_id_is_emitted(tmp_path, target_size, draft_size):
    engine = build(
        save_model(tmp_path / "t", vocab_size=target_size), save_model(tmp_path / "d", vocab_size=draft_size)
    )
    replies = run(engine, MIXED, fixed(4))
    assert replies == solo(engine, MIXED)
    assert max(token for reply in replies for token in reply.tokens) < VOCAB


def test_a_request_that_outgrows_the_drafts_context_finishes_without_it(tiny, engine, tmp_path):
    short = assume_costs(build(tiny.target, save_model(tmp_path, max_position_embeddings=32)))
    requests = [ask("x" * length) for length in (20, 30, 31, 32, 33)]
    for policy in (fixed(8), *POLICIES[-3:]):
        assert run(short, requests, policy) == solo(engine, requests)
    assert short.stats.accepted_tokens > 0


def test_a_prompt_two_tokens_under_the_limit_ends_with_length(tiny):
    reply = run(build(tiny.target, tiny.draft, max_model_len=64), [ask("x" * 62, max_tokens=None)], fixed(8))[0]
    assert (reply.completion_tokens, reply.finish_reason) == (2, "length")


@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_on_a_cramped_engine_equals_solo_runs(tiny, engine, seed):
    rng = random.Random(seed)
    sizes = {"kv_size": "160Ki", "host_offload": "80Ki" if seed % 2 else None}
    cramped = build(tiny.target, tiny.draft, max_model_len=160, max_tokens=rng.choice([16, 40, 256]), **sizes)
    assume_costs(cramped, free_tokens=64)
    requests = [
        ask(LOOP[: rng.randint(1, 100)], rng.choice([0, 1]), rng.randint(1, 60), seed=index) for index in range(40)
    ]
    assert run(cramped, requests, between_steps=lambda: cramped.set_policy(rng.choice(POLICIES))) == solo(
        engine, requests
    )
    assert cramped.pool.free == cramped.pool.pages

"""A target and a draft worker in one process, where a test decides when the worker answers."""

import random
import time
from queue import SimpleQueue

import pytest

from specfleet_api.policy import Mode, Policy
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.settings import DraftQuantization, EngineSettings
from specfleet_engine.server.draft_worker.convert import read_answer, read_ask, write_answer, write_ask
from specfleet_engine.speculation.remote import proposer
from specfleet_engine.speculation.remote.proposer import RemoteProposer
from specfleet_engine.speculation.remote.protocol import RequestKind
from specfleet_engine.speculation.remote.worker import DraftWorker
from tests.support.costs import assume_costs
from tests.support.engine import LOOP, PLAIN, adaptive, ask, build, fixed, forked, run, solo, submit, watch_trees
from tests.support.tiny_models import VOCAB, save_model

MIXED = [ask("Once upon a time", max_tokens=90), ask(LOOP, 0.7, 90, top_p=0.9, seed=-2), ask("a", 1.5, 70, seed=3)]
NO_LOOKUP = adaptive(8, lookup=False)


class Wire:
    """A `Link` that claims the given costs, whatever this machine's are."""

    def __init__(self, drafter, level_s=0.003, delay_s=0.0):
        self.drafter, self.delay_s, self.level_s = drafter, delay_s, level_s
        self.greeting = drafter.greeting._replace(sizes=[1, 100], seconds=[level_s] * 2)
        self.answers, self.asks, self.frozen, self.spoil = SimpleQueue(), [], False, lambda answer: answer
        drafter._pass_s = lambda tokens: level_s

    def send(self, ask):
        self.asks.append(ask)
        sent_at = time.monotonic()
        self.drafter.take(self, read_ask(write_ask(ask)), sent_at)
        while self.drafter.busy and not self.frozen:
            for wire, answer in self.drafter.step():
                answer = wire.spoil(read_answer(write_answer(answer._replace(pace=1, seconds=0)), VOCAB))
                wire.answers.put((answer, sent_at + wire.delay_s))

    def drafts(self):
        return [ask for ask in self.asks if ask.kind == RequestKind.DRAFT and ask.questions]


def worker(model, **settings):
    settings = {"device": "cpu", "threads": 1, "dtype": "float32", "kv_size": "8Mi"} | settings
    return DraftWorker.load(EngineSettings(model, **settings), DraftQuantization.NONE)


def target(tiny, wires, free_tokens=24, **settings):
    engine = assume_costs(build(tiny.target, **{"kv_size": "8Mi"} | settings), free_tokens)
    engine.set_draft(RemoteProposer(lambda: wires, engine.target.runner.costs, engine.stats))
    return engine


@pytest.fixture(scope="module")
def expected(tiny):
    return solo(build(tiny.target, kv_size="8Mi"), MIXED)


@pytest.mark.parametrize("policy", [fixed(4), NO_LOOKUP, adaptive()], ids=["fixed", "trees", "with lookup"])
def test_the_answer_is_the_same_and_a_perfect_draft_is_always_right(tiny, expected, policy):
    wire = Wire(worker(tiny.target))
    engine = target(tiny, [wire])
    trees = watch_trees(engine)
    assert run(engine, MIXED, policy) == expected
    assert engine.stats.hits == engine.stats.trials > 100 and max(max(tree.depths) for tree in trees) >= 4
    assert any(map(forked, trees)) == (policy.mode == Mode.ADAPTIVE)
    assert not wire.drafter.sequences and wire.drafter.pool.usage == 0
    assert sum(len(question.tokens) for ask in wire.asks for question in ask.questions) <= sum(
        reply.prompt_tokens + reply.completion_tokens for reply in expected
    )


def test_a_worker_draws_with_the_choices_noise_and_a_schema_still_holds(tiny):
    engine, second = target(tiny, [Wire(worker(tiny.target))]), [ask("a", 1, seed=1, choice=1)]
    assert run(engine, second, fixed(4)) == solo(engine, second) and engine.stats.hits == engine.stats.trials > 20
    held = [ask("a", 1, seed=1, schema='{"type": "array", "items": {"enum": ["one", "other"]}, "minItems": 4}')]
    assert run(engine, held, adaptive()) == solo(engine, held)


def test_targets_share_workers_and_one_that_goes_is_forgotten(tiny, expected):
    drafters = [worker(tiny.draft) for _ in range(2)]
    wires = [[Wire(drafter) for drafter in drafters] for _ in range(2)]
    leaving, staying = (target(tiny, own) for own in wires)
    leaving.set_policy(fixed(3))
    for index, request in enumerate(MIXED):
        submit(leaving, request, str(index))
    for _ in range(5):
        leaving.step()
    assert run(staying, MIXED, fixed(3)) == expected and staying.stats.accepted_tokens > 100
    assert sorted(len(drafter.sequences) for drafter in drafters) == [1, 2]
    for wire in wires[0]:
        wire.drafter.drop(wire)
    assert not any(drafter.sequences or drafter.pool.usage for drafter in drafters)


def test_a_frozen_worker_costs_one_deadline_and_is_used_again_when_it_wakes(tiny, expected):
    wire = Wire(worker(tiny.draft))
    engine, wire.frozen = target(tiny, [wire]), True
    assert run(engine, MIXED, fixed(3)) == expected
    assert engine.stats.late_drafts == len(wire.drafts()) == 1 and not engine.stats.drafts
    wire.frozen = False
    wire.send(wire.asks[-1])
    assert run(engine, MIXED) == expected and engine.stats.accepted_tokens > 100


def test_a_worker_that_dies_and_returns_in_mid_reply(tiny, expected):
    wires, steps, accepted = [Wire(worker(tiny.draft))], iter(range(1000)), []
    engine, fresh = target(tiny, wires), Wire(worker(tiny.draft))

    def disturb():
        if (step := next(steps)) == 3:
            wires[0].frozen = True
            wires[0].answers.put(None)
        elif step == 9:
            wires[0] = fresh
            accepted.append(engine.stats.accepted_tokens)

    assert run(engine, MIXED, fixed(3), disturb) == expected
    assert engine.stats.accepted_tokens > accepted[0] + 60


def test_a_level_cost_is_quoted_only_while_the_pool_has_a_worker(tiny):
    wire, wires = Wire(worker(tiny.draft)), []
    engine = target(tiny, wires)
    for present in ([wire], [], [wire]):
        wires[:] = present
        run(engine, [ask("Once", max_tokens=20)], fixed(3))
        assert (engine.stats.level_cost is not None) == bool(present)


def test_a_pool_too_far_away_to_pay_is_only_probed(tiny):
    wire = Wire(worker(tiny.draft), delay_s=0.9)
    engine, long = target(tiny, [wire]), [ask("Once", max_tokens=300)]
    run(engine, long, NO_LOOKUP)
    assert 0 < len(wire.drafts()) <= 3
    wire.delay_s = 0

    def probe_now():
        engine.speculator.remote._probe_at = 0

    run(engine, long, between_steps=probe_now)
    assert len(wire.drafts()) > 20


def test_a_slow_worker_loses_its_sequences_to_a_fast_one_and_is_tried_again(tiny, expected, monkeypatch):
    fast, slow = Wire(worker(tiny.draft)), Wire(worker(tiny.draft), delay_s=0.2)
    engine = target(tiny, [fast, slow])
    monkeypatch.setattr(proposer, "_PARDON_S", 3600)
    assert run(engine, MIXED, fixed(3)) == expected
    assert slow.asks and len(slow.drafts()) <= 1 and len(fast.drafts()[5].questions) == len(MIXED)
    slow.delay_s = 0
    monkeypatch.setattr(proposer, "_PARDON_S", 0)
    assert run(engine, MIXED) == expected and len(slow.drafts()) > 10


def test_in_fallback_a_probe_measures_the_draft_and_keeps_nothing(tiny, monkeypatch):
    monkeypatch.setattr(proposer, "_PROBE_PAUSES_S", (3600, 3600))  # or a second one may fall in the last steps
    wire = Wire(worker(tiny.target))
    engine, held = target(tiny, [wire]), []
    policy = Policy(Mode.ADAPTIVE, 0, probe=True, lookup=False)
    run(engine, MIXED[1:2], policy, lambda: held.append(len(wire.drafter.sequences)))
    assert engine.stats.hits == engine.stats.trials >= 8 and not wire.drafts() and not any(held[-9:])


@pytest.mark.parametrize(("free_tokens", "staggered"), [(2, True), (200, False)])
def test_half_the_batch_is_drafted_for_while_the_other_is_verified_if_that_is_faster(tiny, free_tokens, staggered):
    requests = [ask(f"Story {number}", 0.5, 60, seed=number) for number in range(6)]
    expected, wire = (
        solo(build(tiny.target, kv_size="8Mi"), requests),
        Wire(worker(tiny.draft), level_s=0.05 if staggered else 0.003),
    )
    engine, overlaps = target(tiny, [wire], free_tokens), []
    score = engine.target.score

    def watch(batch, trees):
        if batch.resting:
            overlaps.append(
                len(wire.drafts()[-1].questions) == len(batch.resting) and not {*batch.resting} & {*batch.counts}
            )
        return score(batch, trees)

    engine.target.score = watch
    assert run(engine, requests, fixed(3)) == expected
    assert (sum(overlaps) > 10) == staggered


def test_nonsense_from_a_worker_changes_nothing(tiny, expected):
    wire, probability = Wire(worker(tiny.draft)), random.Random(0)

    def spoil(answer):
        for rows in answer.trees:
            for index, row in enumerate(rows):
                tokens = [probability.choice([token, probability.randrange(VOCAB)]) for token in row.choices.tokens]
                rows[index] = row._replace(
                    parent=probability.randrange(index or 1), choices=row.choices._replace(tokens=tokens)
                )
        return answer._replace(trees=answer.trees[: probability.randint(0, 9)])

    wire.spoil, engine = spoil, target(tiny, [wire])
    assert run(engine, MIXED, NO_LOOKUP) == expected and engine.stats.drafts


@pytest.mark.parametrize("row", [{"tokens": [VOCAB]}, {"probabilities": [float("nan")]}, {"parent": 1}, {"tokens": []}])
def test_a_malformed_answer_is_refused_before_a_step_sees_it(row):
    message = pb.DraftResponse(
        trees=[pb.DraftTree(rows=[pb.DraftNode(**{"tokens": [1], "probabilities": [0.5]} | row)])]
    )
    with pytest.raises(ValueError, match=r"malformed|out of range"):
        read_answer(message, VOCAB)


def test_a_worker_with_little_room_or_a_short_context_and_a_target_that_preempts(tmp_path, tiny, expected):
    short = save_model(tmp_path, noise=0.005, max_position_embeddings=64)
    wire = Wire(worker(short, kv_size="48Ki", max_model_len=300))
    engine = target(tiny, [wire], free_tokens=4, kv_size="160Ki", max_model_len=300)
    for policy in (fixed(4), NO_LOOKUP, PLAIN):
        assert run(engine, MIXED, policy) == expected
    assert engine.stats.accepted_tokens and engine.stats.preemptions and wire.drafter.pool.usage == 0

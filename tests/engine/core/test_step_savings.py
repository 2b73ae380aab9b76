"""A simulation: real tiny models choose the tokens, and a clock charges each pass what a large model would take."""

import random
from types import SimpleNamespace

import pytest

from specfleet_engine.executor.cost_model import CostCurve
from tests.support.costs import charge, fix_costs
from tests.support.engine import PLAIN, adaptive, ask, build, fixed, submit

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(tiny):
    """Gives the seconds that the requests take, and each source's net saving. A wave ends before the next starts."""

    def serve(draft, policy, requests, *, clients, waves=False, believed=None):
        clock = SimpleNamespace(now=0.0)
        engine = build(tiny.target, getattr(tiny, draft), clock=lambda: clock.now)
        charge(engine.runner, CostCurve([1, 32, 128], [0.08, 0.09, 0.26]), clock)
        charge(engine.speculator.draft.runner, CostCurve([1, 8, 64], [0.004, 0.005, 0.02]), clock)
        if believed:
            fix_costs(engine.runner, believed)
        engine.speculator.draft.probe_timer.clock = lambda: clock.now
        engine.set_policy(policy)
        waiting = list(requests)
        while waiting or engine.busy:
            free = 0 if waves and engine.busy else clients - len(engine.scheduler.sequences)
            for _ in range(min(free, len(waiting))):
                submit(engine, waiting.pop(), str(len(waiting)))
            engine.step()
        totals = engine.stats.savings
        assert totals.busy_s == pytest.approx(clock.now)
        return clock.now, [saved_s - spent_s for saved_s, spent_s in zip(totals.saved_s, totals.spent_s, strict=True)]

    return serve


def traffic(count, lengths=(15, 45)):
    rng = random.Random(0)
    prompts = [tuple(rng.choices(range(2, 258), k=60)) for _ in range(count)]
    return [ask(prompt, 0.3, seed=1, max_tokens=rng.randint(*lengths), ignore_eos=True) for prompt in prompts]


@pytest.mark.parametrize(
    ("requests", "shape", "error"),
    [
        (traffic(3), {"clients": 1}, 0.001),
        (traffic(8, (30, 30)), {"clients": 4, "waves": True}, 0.05),
        (traffic(8), {"clients": 4, "waves": True}, 0.05),
        (traffic(32), {"clients": 4}, 0.1),
    ],
    ids=["alone", "even waves", "uneven waves", "mixed steps"],
)
def test_the_saving_is_that_against_a_run_without_speculation(serve, requests, shape, error):
    seconds, net_s = serve("draft", adaptive(), requests, **shape)
    plain_s, nothing = serve("draft", PLAIN, requests, **shape)
    assert sum(net_s) == pytest.approx(plain_s - seconds, rel=error)
    assert nothing == pytest.approx([0, 0])


@pytest.mark.parametrize("plain_s", [0.065, 0.088])
def test_a_curve_that_misjudges_a_plain_pass_is_corrected_by_timing_one(serve, plain_s):
    believed = CostCurve([1, 2, 32, 128], [plain_s, 0.088, 0.09, 0.26])
    requests = traffic(8, (150, 150))
    seconds, net_s = serve("target", adaptive(), requests, clients=1, believed=believed)
    off_s, _ = serve("target", PLAIN, requests, clients=1)
    assert sum(net_s) == pytest.approx(off_s - seconds, rel=0.05)


def test_a_useless_draft_loses_what_it_took(serve):
    seconds, net_s = serve("useless_draft", fixed(4), traffic(2), clients=1)
    plain_s, _ = serve("useless_draft", PLAIN, traffic(2), clients=1)
    assert net_s == pytest.approx([plain_s - seconds, 0])
    assert net_s[0] < 0


def test_repeated_text_is_lookups_although_the_draft_would_have_had_it_too(serve):
    repeating = ask("A" * 9, max_tokens=60, logit_bias=((65, 100),))
    _, (draft_s, lookup_s) = serve("target", adaptive(), [repeating], clients=1)
    assert lookup_s > 3 * abs(draft_s)
    _, (draft_s, lookup_s) = serve("target", adaptive(lookup=False), traffic(1), clients=1)
    assert lookup_s == 0 < draft_s


def test_the_drafts_weights_are_the_room_that_it_takes(tiny):
    engine = build(tiny.target, tiny.draft)
    pool_bytes = engine.stats.kv_tokens * engine.runner.token_bytes
    share = engine.stats.draft_kv_share
    assert share / (1 - share) * pool_bytes == pytest.approx(engine.draft_loader.shards.held_bytes, rel=0.05)
    assert build(tiny.target).stats.draft_kv_share is None

"""Gives a tiny engine the steady costs of a large model, so that its choices do not depend on this machine."""

from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.speculation.goodput import GoodputTracker


class SteadyGoodput(GoodputTracker):
    """Ignores measured times: the speed-up stays 1, and proposing is free."""

    speedup = 1

    def rest_steps(self, planning_s, plain_step_s):
        return 0

    def update_lag(self, batch, trees, outputs, propose_s):
        super().update_lag(batch, trees, outputs, 0)


def fix_costs(runner, curve):
    """The engine's parts share the runner's curve, so it is changed in place."""
    vars(runner.costs).update(vars(curve), observe=lambda *_: None)


def charge(runner, curve, clock):
    """Each of the runner's passes then advances `clock.now` by what the curve says."""
    fix_costs(runner, curve)
    logits = runner.logits

    def timed(forward_batch):
        clock.now += curve.seconds(PassSize.of(forward_batch))
        return logits(forward_batch)

    runner.logits = timed


def assume_costs(engine, free_tokens=24, draft_s=0.003):
    """A pass takes the same time for up to `free_tokens`, and grows linearly beyond."""

    def flat_then_linear(seconds):
        return CostCurve([1, free_tokens, 100 * free_tokens], [seconds, seconds, 100 * seconds])

    fix_costs(engine.runner, flat_then_linear(0.08))
    if engine.speculator.draft:
        fix_costs(engine.speculator.draft.runner, flat_then_linear(draft_s))
    engine.speculator.goodput = SteadyGoodput(engine.runner.costs)
    return engine

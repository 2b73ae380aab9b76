from specfleet_engine.executor.cost_model import CostCurve


def assume_costs(engine, free_tokens=24, draft_s=0.003):
    """Gives a tiny engine the steady costs of a large model, so that its choices do not depend on this machine."""

    def assume(runner, seconds):
        vars(runner.costs).update(
            vars(CostCurve([1, free_tokens, 100 * free_tokens], [seconds, seconds, 100 * seconds]))
        )
        runner.costs.observe = lambda *_: None

    assume(engine.target.runner, 0.08)
    if engine.speculator.model:
        assume(engine.speculator.model.runner, draft_s)
    propose = engine.speculator.propose
    engine.speculator.propose = lambda batch, speedup: propose(batch, 1)
    count_lag = engine._meter._count_lag
    engine._meter._count_lag = lambda batch, trees, chunks, propose_s: count_lag(batch, trees, chunks, 0)
    return engine

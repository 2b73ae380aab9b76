"""What the target's pass leaves behind."""

import gc

from specfleet_engine.sampling.logprobs import HeldLogits
from tests.support.engine import ask, run


def test_a_steps_held_logits_are_freed_without_the_cycle_collector(engine):
    gc.collect()
    gc.disable()
    try:
        run(engine, [ask("a", max_tokens=3, logprobs=1)])
        assert not any(type(each) is HeldLogits for each in gc.get_objects())
    finally:
        gc.enable()

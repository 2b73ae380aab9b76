"""Swaps the draft of an engine that a test steps itself."""

import shutil
from concurrent.futures import Future
from contextlib import closing

from specfleet_api.settings import DraftChoice
from specfleet_engine.core.draft_swap import DraftSwap
from specfleet_store.drafts import CARD
from tests.support.engine import ask, fixed, run
from tests.support.waiting import eventually

LINEAGE = "0123456789abcdef"


def learned(store, model, version, card="{}"):
    """Puts a model into the store, and returns the choice that names it."""
    folder = shutil.copytree(model, store / "drafts" / LINEAGE / f"v{version}", dirs_exist_ok=True)
    (folder / CARD).write_text(card)
    return DraftChoice("base", quantization="none", learned=f"{LINEAGE}/v{version}")


def idle_swap(engine, current=None, **options):
    """A context with a swap that switches on its own thread, so the test must not step at that moment."""

    def now(work):
        result = Future()
        result.set_result(work(engine))
        return result

    return closing(DraftSwap(engine.draft_loader, current, now, **options))


def outcome(swap):
    """Waits for the swap, and returns its error or an empty string."""
    eventually(lambda: not swap.attempt or swap.attempt.error)
    return swap.attempt.error if swap.attempt else ""


def change(swap, choice):
    swap.request(choice)
    return outcome(swap)


def in_mid_reply(swap, choices):
    """A `between_steps` for `run`, which swaps to the next of these drafts after each step."""
    remaining = list(choices)

    def between_steps():
        if remaining:
            assert not change(swap, remaining.pop(0))

    return between_steps


def acceptance_of(engine, max_tokens=40):
    hits = engine.stats.hits
    trials = engine.stats.trials
    run(engine, [ask("Once upon a time", max_tokens=max_tokens)], fixed(3))
    return (engine.stats.hits - hits) / (engine.stats.trials - trials)

"""Another draft model, while requests run."""

import gc
import os
import shutil
import tempfile
import time
import weakref
from concurrent.futures import Future

import pytest

from specfleet_api.settings import DraftChoice
from specfleet_engine.core.draft_swap import DraftSwap
from specfleet_store.drafts import CARD
from tests.support.engine import ask, build, fixed, run, solo
from tests.support.server import eventually
from tests.support.swaps import LINEAGE, acceptance_of, change, idle_swap, in_mid_reply, learned
from tests.support.tiny_models import other_tokenizer, save_model

REQUESTS = [ask("Once upon a time. " * 4, max_tokens=120), ask("a", 0.8, 120, seed=1)]


def swapping(engine, old, new, drafts=None, clock=time.monotonic):
    """Runs the requests with a swap after their third step. Gives the swap, the replies and the later acceptance."""
    steps = iter(range(1000))
    counts = []

    def now(work):
        (result := Future()).set_result(work(engine))
        if drafts is not None:
            drafts.append(engine.speculator.draft is not None)
        return result

    def between_steps():
        if next(steps) == 3:
            swap.request(DraftChoice(new, quantization="none"))
            eventually(lambda: not swap.attempt or swap.attempt.error)
            counts.extend((engine.stats.hits, engine.stats.trials))

    swap = DraftSwap(engine.draft_loader, DraftChoice(old, quantization="none"), now, clock, standby_s=0)
    replies = run(engine, REQUESTS, fixed(3), between_steps)
    return swap, replies, (engine.stats.hits - counts[0]) / (engine.stats.trials - counts[1])


def leave_room(engine, monkeypatch, spare_bytes):
    limit = engine.draft_loader.shards.fixed_bytes + engine.draft_loader.shards.held_bytes + spare_bytes
    monkeypatch.setattr("specfleet_engine.util.host.memory_bytes", lambda: limit)


@pytest.mark.parametrize("both_fit", [True, False])
def test_running_requests_go_on_with_the_new_draft_and_none_of_the_old_is_left(tmp_path, tiny, monkeypatch, both_fit):
    old = save_model(tmp_path, seed=1)  # of the same shape, so its cached pages would pass for the new one's
    engine = build(tiny.target, old, kv_size="8Mi", draft_quantization="none")
    drafts = []
    expected = solo(engine, REQUESTS)
    first = weakref.ref(engine.speculator.draft.runner)
    if not both_fit:
        leave_room(engine, monkeypatch, 0)
    swap, replies, acceptance = swapping(engine, old, tiny.target, drafts)
    assert replies == expected and acceptance == 1 and swap.current.model == tiny.target
    assert drafts == ([True] if both_fit else [False, True])
    eventually(lambda: first() is None)
    assert engine.pool.usage == 0


def truncated(folder):
    save_model(folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:9000])


@pytest.mark.parametrize(
    ("make", "spare_bytes", "message"),
    [
        (other_tokenizer, 1 << 31, "the draft needs the target's tokenizer"),
        (shutil.rmtree, 1 << 31, "is not a folder"),
        (truncated, 1 << 31, "model.safetensors"),
        (truncated, 0, "model.safetensors"),
        (lambda folder: save_model(folder, num_hidden_layers=3), 1 << 31, "larger than the pool's pages allow"),
        (lambda folder: save_model(folder, intermediate_size=1024), 0, "of memory"),
    ],
    ids=["tokenizer", "absent", "broken", "broken, after the old has made way", "large KV", "large weights"],
)
def test_a_draft_that_cannot_be_used_leaves_the_old_one(tmp_path, tiny, monkeypatch, make, spare_bytes, message):
    engine = build(tiny.target, tiny.target, kv_size="8Mi", draft_quantization="none")
    expected = solo(engine, REQUESTS)
    make(tmp_path)
    leave_room(engine, monkeypatch, spare_bytes)
    now = [0]
    swap, replies, acceptance = swapping(engine, tiny.target, str(tmp_path), clock=lambda: now[0])
    assert replies == expected and acceptance == 1 and swap.current.model == tiny.target
    assert message in swap.attempt.error
    now[0] = 301
    assert swap.attempt is None


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """The folder that receives the copies of learned drafts."""
    (tmp_path / "copies").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "copies"))
    return tmp_path / "copies"


@pytest.mark.full
def test_learned_drafts_are_copied_once_and_only_two_copies_are_kept(tmp_path, tiny, copies):
    store = tmp_path / "store"
    engine = build(tiny.target, tiny.draft, kv_size="8Mi")
    poor = learned(store, tiny.useless_draft, 1)
    perfect = learned(store, tiny.target, 2)
    with idle_swap(engine, store_location=str(store)) as swap:
        assert not change(swap, poor) and acceptance_of(engine) < 0.5
        assert not change(swap, perfect) and acceptance_of(engine) == 1
        first_copies = set(copies.iterdir())
        assert not change(swap, poor) and set(copies.iterdir()) == first_copies
        assert not change(swap, learned(store, tiny.draft, 3)) and len(list(copies.iterdir())) == 2

        learned(store, tiny.target, 1, card='{"discarded and learnt again": true}')
        assert not change(swap, poor) and acceptance_of(engine) == 1
    engine = swap = None
    eventually(lambda: gc.collect() is not None and not list(copies.iterdir()))


def test_the_copy_of_a_learned_draft_goes_with_the_standby(tmp_path, tiny, copies):
    store = tmp_path / "store"
    with idle_swap(build(tiny.target, tiny.draft, kv_size="8Mi"), store_location=str(store), standby_s=0) as swap:
        assert not change(swap, learned(store, tiny.useless_draft, 1)) and len(list(copies.iterdir())) == 1
        assert not change(swap, DraftChoice(tiny.draft))
        eventually(lambda: gc.collect() is not None and not list(copies.iterdir()))


def test_the_copy_of_a_learned_draft_that_fails_to_warm_up_goes_too(tmp_path, tiny, copies, monkeypatch):
    def fail(*_):
        assert list(copies.iterdir())
        raise MemoryError

    store = tmp_path / "store"
    engine = build(tiny.target, tiny.draft, kv_size="8Mi")
    monkeypatch.setattr(engine.draft_loader, "_make_runner", fail)
    with idle_swap(engine, store_location=str(store), standby_s=0) as swap:
        assert "MemoryError" in change(swap, learned(store, tiny.useless_draft, 1))
        eventually(lambda: gc.collect() is not None and not list(copies.iterdir()))


def test_a_learned_draft_that_cannot_be_had_leaves_the_old_one(tmp_path, tiny, copies):
    store = tmp_path / "store"
    engine = build(tiny.target, tiny.target, kv_size="8Mi", draft_quantization="none")
    good = learned(store, tiny.useless_draft, 1)
    with idle_swap(engine) as swap:
        assert "start it with --capture" in change(swap, good)
    with idle_swap(engine, store_location=str(store)) as swap:
        assert "the store has no learned draft at" in change(swap, DraftChoice("base", learned=f"{LINEAGE}/v2"))
        assert "'../v1' is not the name of a learned draft" in change(swap, DraftChoice("base", learned="../v1"))
    assert acceptance_of(engine) == 1 and not list(copies.iterdir())


def test_a_store_that_hangs_does_not_hold_up_a_later_swap(tmp_path, tiny, copies):
    engine = build(tiny.target, tiny.useless_draft, kv_size="8Mi")
    choice = learned(tmp_path, tiny.useless_draft, 1)
    card = tmp_path / "drafts" / choice.learned / CARD
    with idle_swap(engine, store_location=str(tmp_path)) as swap:
        assert not change(swap, choice) and not change(swap, DraftChoice(tiny.draft))
        card.unlink()
        os.mkfifo(card)
        swap.request(choice)
        with card.open("w") as pipe:  # The swap's thread is reading it now, and waits until it is closed.
            assert not change(swap, DraftChoice(tiny.target, quantization="none"))
            pipe.write("{}")
        eventually(lambda: not swap.loading)
    assert swap.current.model == tiny.target and acceptance_of(engine) == 1


def test_two_drafts_take_turns_without_being_loaded_or_timed_again(tmp_path, tiny, copies):
    engine = build(tiny.target, tiny.draft, kv_size="8Mi", draft_quantization="none")
    expected = solo(engine, REQUESTS)
    base = DraftChoice(tiny.draft, quantization="none")
    tuned = learned(tmp_path, tiny.target, 1)
    first = engine.speculator.draft
    with idle_swap(engine, base, store_location=str(tmp_path)) as swap:
        assert not change(swap, tuned)
        second = engine.speculator.draft
        assert second is not first and second.costs is first.costs
        assert run(engine, REQUESTS, fixed(3), in_mid_reply(swap, [base, tuned] * 4 + [base])) == expected
        assert engine.speculator.draft is first and acceptance_of(engine) < 1
        assert not change(swap, tuned) and engine.speculator.draft is second and acceptance_of(engine) == 1

        assert not change(swap, DraftChoice(tiny.draft, quantization="int8"))
        assert engine.speculator.draft.costs is not first.costs
    assert len(engine.draft_loader.shards.loaded) == 2 and engine.pool.usage == 0


def test_a_folder_that_has_changed_since_it_served_is_read_again(tmp_path, tiny):
    folder = DraftChoice(save_model(tmp_path, seed=1), quantization="none")
    engine = build(tiny.target, folder.model, kv_size="8Mi", draft_quantization="none")
    with idle_swap(engine, folder) as swap:
        assert not change(swap, DraftChoice(tiny.draft))
        shutil.copytree(tiny.target, tmp_path, dirs_exist_ok=True)
        assert not change(swap, folder) and acceptance_of(engine) == 1

"""Opens, loads and frees a draft on every rank that holds a part of it, while the ranks go on serving.

The leader asks, and each worker answers from a thread beside its passes. None of this is a collective call, so a rank
that fails here only says so, and the replica keeps its old draft.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from specfleet_api.settings import DraftChoice, DraftQuantization, StartupError
from specfleet_engine.executor.leader import Leader
from specfleet_engine.loader.draft_shards import DraftShard, DraftShards
from specfleet_engine.loader.rank_agreement import compare_digests, compare_facts, model_facts, sample_digest
from specfleet_engine.loader.source import ModelSource

_DraftName = tuple[str, str | None, str, str, str]
"""In a message: a `DraftChoice`'s fields, then the leader's folder for it."""


class OpenedDraft(NamedTuple):
    """A draft that is on the disk of every rank that needs it."""

    choice: DraftChoice
    source: ModelSource


class DraftRanks:
    """The leader's side, and all there is with a single rank. Its methods raise `StartupError` if any rank does.

    Any thread may call them, but only one at a time, except for `open`.
    """

    def __init__(self, shards: DraftShards, leader: Leader | None) -> None:
        self._shards = shards
        self._leader = leader

    def open(self, choice: DraftChoice, store_location: str | None) -> OpenedDraft:
        """Downloads a draft, and makes every check that needs no weights."""
        draft = OpenedDraft(choice, self._shards.sources.open(choice, store_location))
        with self._forgetting_on_error(draft):
            compare_facts(self._on_ranks(draft, lambda: _facts(choice, draft.source), "open", store_location))
        return draft

    def fits_beside(self, draft: OpenedDraft) -> bool:
        """Returns whether every rank can load a draft while the others stay in memory."""
        return all(self._on_ranks(draft, lambda: self._shards.fits_beside(draft.source), "fits_beside"))

    def load(self, number: int, draft: OpenedDraft) -> DraftShard:
        """Returns the leader's shard. After an error, other ranks may hold theirs until `keep_only` is called."""

        def load_own() -> str:
            return sample_digest(self._shards.load(number, draft.source).model)

        with self._forgetting_on_error(draft):
            compare_digests("draft", self._on_ranks(draft, load_own, "load", number))
        return self._shards.loaded[number]

    def keep_only(self, numbers: Collection[int]) -> None:
        """Frees every other draft. No step may use one of those again."""
        self._shards.keep_only(numbers)
        if self._leader:
            self._leader.answers(self._leader.ask("keep_only", list(numbers)))

    def forget_learned(self, but: str) -> None:
        """Lets go of the copy of every learned draft but the one of this name."""
        self._shards.sources.forget_learned(but)
        if self._leader:
            self._leader.answers(self._leader.ask("forget_learned", but))

    def _on_ranks(self, draft: OpenedDraft, own_part: Callable[[], Any], verb: str, *arguments: object) -> list[Any]:
        """Does the leader's part while the workers do theirs. It returns each rank's result, once all have ended."""
        if self._leader is None or draft.source.ranks == 1:
            return [own_part()]
        asked = self._leader.ask(verb, _name(draft), *arguments)
        try:
            own_result = own_part()
        finally:
            answers = self._leader.answers(asked)
        return [own_result, *answers]

    @contextmanager
    def _forgetting_on_error(self, draft: OpenedDraft) -> Iterator[None]:
        """Has the draft fetched again at the next try, since a download may have been at fault."""
        try:
            yield
        except Exception:
            self._on_ranks(draft, lambda: self._shards.sources.forget(draft.choice), "forget")
            raise


def answer(shards: DraftShards, question: tuple[Any, ...], on_leader_node: bool) -> object:
    """A worker's side: does its part of what `DraftRanks` has asked."""
    verb, subject, *arguments = question
    if verb == "keep_only":
        shards.keep_only(subject)
        return None
    if verb == "forget_learned":
        shards.sources.forget_learned(subject)
        return None
    choice = _choice(subject, on_leader_node)
    if verb == "open":
        return _facts(choice, shards.sources.open(choice, *arguments))
    if verb == "forget":
        shards.sources.forget(choice)
        return None
    source = shards.sources.recall(choice)
    if source is None:
        raise StartupError("its files have changed since they were checked")
    if verb == "fits_beside":
        return shards.fits_beside(source)
    (number,) = arguments
    return sample_digest(shards.load(number, source).model)


def _name(draft: OpenedDraft) -> _DraftName:
    choice = draft.choice
    return choice.model, choice.revision, str(choice.quantization), choice.learned, str(draft.source.folder)


def _choice(name: _DraftName, on_leader_node: bool) -> DraftChoice:
    """The ranks of the leader's node share its copy of a learned draft. Other nodes read the store themselves."""
    model, revision, quantization, learned, leader_folder = name
    if learned and on_leader_node:
        return DraftChoice(leader_folder, None, DraftQuantization(quantization))
    return DraftChoice(model, revision, DraftQuantization(quantization), learned)


def _facts(choice: DraftChoice, source: ModelSource) -> dict[str, str]:
    return model_facts("draft", str(source.folder) if choice.learned else choice.model, source)

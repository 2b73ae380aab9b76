"""Chooses the replies that a round trains on, and those that it holds out."""

import hashlib
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specfleet_api.settings import StartupError
from specfleet_engine.learning.card import Card
from specfleet_engine.learning.examples import Example, cut, first_within, reply_tokens
from specfleet_engine.learning.reader import Contents, read_samples
from specfleet_store.samples import Origin, SampleFile
from specfleet_store.store import Store

LEAST_TOKENS = 500
LEAST_REPLIES = 8
HELD_OUT_TOKENS = 8192
"""The most reply tokens that are scored."""
_HELD_OUT_SHARE = 0.1
_LEAST_HELD_OUT = 4
_OLD_SHARE = 0.25
"""The part of a round that repeats what the draft has learnt before."""
_VISIBLE_ASCII = re.compile("[!-~]")


class Reply(NamedTuple):
    prompt_hash: bytes
    examples: list[Example]
    is_old: bool


@dataclass
class Skipped:
    """What was left out of the files that a round read."""

    corrupt_samples: int = 0
    corrupt_files: int = 0
    other_target_samples: int = 0

    def __str__(self) -> str:
        return (
            f"{self.corrupt_samples} corrupt samples, {self.corrupt_files} corrupt files and"
            f" {self.other_target_samples} samples of other targets were skipped"
        )


@dataclass(frozen=True, repr=False)
class Dataset:
    target: str
    training: list[Example]
    held_out: list[list[Example]]
    """The examples of each held-out reply."""
    held_out_by_prompt: bool
    """False if the traffic has so few prompts that the held-out replies may share theirs with those trained on."""
    old_tokens: int
    newest_sample_at: float
    skipped: Skipped
    keys: list[str]
    """The files that were read. A selection from only these gives the same dataset."""

    @property
    def digest(self) -> str:
        examples = [*self.training, *(example for reply in self.held_out for example in reply)]
        return hashlib.sha256(repr([(example.context, example.reply) for example in examples]).encode()).hexdigest()


def select(
    store: Store,
    files: Sequence[SampleFile],
    *,
    pieces: Mapping[int, str],
    vocabulary: int,
    max_tokens: int,
    parent: Card | None,
) -> Dataset:
    """Takes the newest replies of the newest target, and mixes in some of those that `parent` was trained on.

    `pieces` is the draft's tokenizer, and `vocabulary` the number of its embeddings.
    """
    newest_first = sorted((file for file in files if file.complete), key=lambda file: file.key, reverse=True)
    source = _Source(store, pieces, vocabulary)
    origin, newest_sample_at = source.newest_origin(newest_first)
    _check_tokenizer(origin, pieces)
    learnt_until = parent.newest_sample_at if parent and parent.target == origin.target else -1
    new_files = [file for file in newest_first if file.captured_at > learnt_until]
    old_files = [file for file in newest_first if file.captured_at <= learnt_until]
    old_files.sort(key=lambda file: _hash(file.key.encode()))  # a shuffle, so that every age has a part

    wanted_tokens = max_tokens / (1 - _HELD_OUT_SHARE)
    old = source.gather(old_files, origin.target, _OLD_SHARE * wanted_tokens, is_old=True)
    new_tokens = wanted_tokens - min(_cost(old), _OLD_SHARE * wanted_tokens)
    new = source.gather(new_files, origin.target, new_tokens, is_old=False)
    _check_amount(new, source.skipped, has_old=bool(old_files))
    old = _within(old, min(_cost(new), new_tokens) * _OLD_SHARE / (1 - _OLD_SHARE))

    replies = new + old
    held_out = _hold_out_prompts(replies)
    by_prompt = bool(held_out)
    held_out = held_out or _hold_out_replies(replies)
    training = [reply for index, reply in enumerate(replies) if index not in held_out]
    scored = [replies[index] for index in sorted(held_out)]
    if by_prompt:
        scored = _without_copies(scored)
    scored.sort(key=lambda reply: reply.prompt_hash if by_prompt else b"")  # so that the bound favours no age

    old_examples = _examples(_within((reply for reply in training if reply.is_old), _OLD_SHARE * max_tokens))
    room_tokens = max_tokens - sum(example.cost_tokens for example in old_examples)
    return Dataset(
        target=origin.target,
        training=first_within(_examples(reply for reply in training if not reply.is_old), room_tokens) + old_examples,
        held_out=_bounded(scored),
        held_out_by_prompt=by_prompt,
        old_tokens=reply_tokens(old_examples),
        newest_sample_at=newest_sample_at,
        skipped=source.skipped,
        keys=sorted(source.keys),
    )


class _Source:
    """Reads files of samples, and keeps count of what it skips."""

    def __init__(self, store: Store, pieces: Mapping[int, str], vocabulary: int) -> None:
        self.skipped = Skipped()
        self.keys: set[str] = set()
        self._store = store
        self._pieces = pieces
        self._vocabulary = vocabulary

    def newest_origin(self, newest_first: Sequence[SampleFile]) -> tuple[Origin, float]:
        for file in newest_first:
            contents = self._read(file)
            if contents:
                return contents.origin, file.captured_at
        corrupt = f", and {self.skipped.corrupt_files} files are corrupt" if self.skipped.corrupt_files else ""
        raise StartupError(f"too little data: the store has no samples{corrupt}; name the one that --capture fills")

    def gather(self, files: Sequence[SampleFile], target: str, wanted_tokens: float, is_old: bool) -> list[Reply]:
        """Reads files in turn, each from its last sample, until their replies cost `wanted_tokens`."""
        replies: list[Reply] = []
        tokens = 0
        for file in files:
            contents = self._read(file)
            if not contents:
                continue
            if contents.origin.target != target or _differing_tokens(contents.origin, self._pieces):
                self.skipped.other_target_samples += len(contents.samples) + contents.corrupt_lines
                continue
            self.skipped.corrupt_samples += contents.corrupt_lines
            for sample in reversed(contents.samples):
                examples = list(cut(sample, replies[-1].examples[0].context if replies else ()))
                replies.append(Reply(_hash(array("q", sample.prompt).tobytes()), examples, is_old))
                tokens += _cost(replies[-1:])
                if tokens >= wanted_tokens and not _is_too_few(replies):
                    return replies
        return replies

    def _read(self, file: SampleFile) -> Contents | None:
        try:
            contents = read_samples(self._store.read(file.key), self._vocabulary)
        except FileNotFoundError:  # It has been pruned since it was listed.
            return None
        if not contents and file.key not in self.keys:
            self.skipped.corrupt_files += 1
        self.keys.add(file.key)
        return contents


def _differing_tokens(origin: Origin, pieces: Mapping[int, str]) -> list[str]:
    """Only visible ASCII is compared. Tokenizer libraries spell the rest differently, such as "Ġthe" and " the"."""
    return [
        token
        for token, piece in origin.pieces.items()
        if _VISIBLE_ASCII.findall(pieces.get(int(token), "")) != _VISIBLE_ASCII.findall(piece)
    ]


def _check_tokenizer(origin: Origin, pieces: Mapping[int, str]) -> None:
    tokens = _differing_tokens(origin, pieces)
    if tokens:
        token = tokens[0]
        raise StartupError(
            f"the draft needs the tokenizer of {origin.target:.200}, which gave the samples, but token {token} is"
            f" {origin.pieces[token]!r:.80} there and {pieces.get(int(token))!r:.80} in the draft"
        )


def _is_too_few(replies: Sequence[Reply]) -> bool:
    return len(replies) < LEAST_REPLIES or reply_tokens(_examples(replies)) < LEAST_TOKENS


def _check_amount(new: Sequence[Reply], skipped: Skipped, has_old: bool) -> None:
    if _is_too_few(new):
        which = " that the draft has not been trained on" if has_old else ""
        note = f" ({skipped})" if skipped != Skipped() else ""
        raise StartupError(
            f"too little data: the store has {reply_tokens(_examples(new))} tokens in {len(new)} replies{which}{note},"
            f" and a round needs {LEAST_TOKENS} in {LEAST_REPLIES}; capture more"
        )


def _hold_out_prompts(replies: Sequence[Reply]) -> set[int]:
    """Returns the indexes of the replies whose prompt is held out in every round, or none if that is no fair test."""
    limit = int(_HELD_OUT_SHARE * 2**64).to_bytes(8)
    chosen = {index for index, reply in enumerate(replies) if reply.prompt_hash < limit}
    prompts = {replies[index].prompt_hash for index in chosen}
    return chosen if len(prompts) >= _LEAST_HELD_OUT and 2 * len(chosen) <= len(replies) else set()


def _hold_out_replies(replies: Sequence[Reply]) -> set[int]:
    """Returns the indexes of a share of the replies. This suits traffic that repeats a few prompts, as it will go on.

    A prompt's first reply is ranked by the prompt's hash, so prompts that do not repeat are still held out by it.
    """
    repeats: Counter[bytes] = Counter()
    ranks = []
    for reply in replies:
        count = repeats[reply.prompt_hash]
        ranks.append(_hash(reply.prompt_hash + count.to_bytes(8)) if count else reply.prompt_hash)
        repeats[reply.prompt_hash] += 1
    by_rank = sorted(range(len(replies)), key=ranks.__getitem__)
    return set(by_rank[: max(_LEAST_HELD_OUT, int(_HELD_OUT_SHARE * len(replies)))])


def _without_copies(replies: Iterable[Reply]) -> list[Reply]:
    """A copy of a reply is no further evidence, and would make the margin seem smaller than it is."""
    return list({(reply.prompt_hash, *reply.examples[0].reply): reply for reply in replies}.values())


def _bounded(held_out: Sequence[Reply]) -> list[list[Example]]:
    """Keeps `HELD_OUT_TOKENS`, and so little of a long reply that several others have room."""
    shortened = [reply._replace(examples=first_within(reply.examples, HELD_OUT_TOKENS / 8)) for reply in held_out]
    return [reply.examples for reply in _within(shortened, HELD_OUT_TOKENS)]


def _within(replies: Iterable[Reply], budget_tokens: float) -> list[Reply]:
    """Returns the replies, in order, that the budget still has room for."""
    kept = []
    for reply in replies:
        cost_tokens = _cost([reply])
        if cost_tokens <= budget_tokens:
            kept.append(reply)
            budget_tokens -= cost_tokens
    return kept


def _examples(replies: Iterable[Reply]) -> list[Example]:
    return [example for reply in replies for example in reply.examples]


def _cost(replies: Iterable[Reply]) -> int:
    return sum(example.cost_tokens for example in _examples(replies))


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()

"""Whatever the leader does to a sharded model or to its KV, every worker does to its own shard.

Workers keep no state of requests. The page numbers and slots in an order mean the same on every rank.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np
import torch

from specfleet_engine.distributed.collectives import Collectives
from specfleet_engine.executor.leader import Leader
from specfleet_engine.kernels.forward_batch import EVERY_STAGE, Branch, ForwardBatch, SamplingMetadata, TopK
from specfleet_engine.kernels.interface import AttentionScores, Compiled, DeviceDrafter, Forward, KvCache, ModelBackend
from specfleet_engine.loader.rank import LoadedRank


def mirrored(loaded_rank: LoadedRank, leader: Leader) -> ModelBackend:
    """The kernels for the leader's sharded models. It also ties the host tier to the workers' tiers."""
    if tier := loaded_rank.tier:
        for method in ("copy_out", "copy_in", "wait"):
            setattr(tier, method, _announced(leader, method, getattr(tier, method)))
    return (_GrowingMirror if isinstance(loaded_rank.kernels, DeviceDrafter) else _Mirror)(loaded_rank, leader)


def follow(loaded_rank: LoadedRank, next_order: Callable[[], tuple[Any, ...]]) -> NoReturn:
    """A worker's loop."""
    kernels, process_group, programs = loaded_rank.kernels, loaded_rank.process_group, dict[int, Compiled]()
    assert process_group
    cold = set(range(len(loaded_rank.models_and_caches)))
    while True:
        match order := next_order():
            case "pass", model, forward_batch:
                logits = programs[model](forward_batch)
                if model in cold and isinstance(kernels, DeviceDrafter):  # a worker draws only in `grow`
                    cold.remove(model)
                    kernels.sample(logits, [EVERY_STAGE] * len(logits), loaded_rank.tokenizer.size, 2)
            case "grow", model, *arguments if isinstance(kernels, DeviceDrafter):
                kernels.grow(programs[model], *arguments)
            case "move", model, pages, moves:
                kernels.move(loaded_rank.models_and_caches[model][1], pages, moves)
            case ("flush",):
                kernels.flush()
            case "attention_scores", model:
                _mean_tallies(programs[model], process_group)
            case "tier", method, *arguments:
                getattr(loaded_rank.tier, method)(*arguments)
            case "compile", model, max_tokens:
                forward, cache = loaded_rank.models_and_caches[model]
                programs[model] = kernels.compile(forward, cache, max_tokens)
            case _:
                raise ValueError(f"unknown order {order[0]!r}")


def _announced(leader: Leader, name: str, method: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        leader.send("tier", name, *arguments)
        method(*arguments)

    return call


def _mean_tallies(program: Compiled, process_group: Collectives) -> list[AttentionScores]:
    """Each rank's are means over its own heads."""
    own = program.attention_scores
    total = torch.from_numpy(np.concatenate([tally.ravel() for tally in own])).to(process_group.device)
    process_group.all_reduce(total)
    means = np.split(total.cpu().numpy() / process_group.size, list(accumulate(tally.size for tally in own[:-1])))
    return [mean.reshape(tally.shape) for mean, tally in zip(means, own, strict=True)]


class _Program:
    def __init__(self, own: Compiled, model: int, leader: Leader, process_group: Collectives) -> None:
        self.own, self.model, self._leader, self._peers = own, model, leader, process_group
        self.attention_scores: list[AttentionScores] = []

    def __call__(self, forward_batch: ForwardBatch) -> torch.Tensor:
        self._leader.send("pass", self.model, forward_batch)
        logits, self.attention_scores = self.own(forward_batch), []
        if any(seq_slice.observed_tokens for seq_slice in forward_batch):
            self._leader.send("attention_scores", self.model)
            self.attention_scores = _mean_tallies(self.own, self._peers)
        return logits


class _Mirror:
    def __init__(self, loaded_rank: LoadedRank, leader: Leader) -> None:
        assert loaded_rank.process_group
        self._kernels, self._peers, self._leader = loaded_rank.kernels, loaded_rank.process_group, leader
        self._models = {cache: index for index, (_, cache) in enumerate(loaded_rank.models_and_caches)}
        self.prefill_tokens = loaded_rank.kernels.prefill_tokens

    def sample(
        self, logits: torch.Tensor, sampling_metadata: list[SamplingMetadata], vocabulary: int, width: int
    ) -> list[TopK]:
        """The leader's alone."""
        return self._kernels.sample(logits, sampling_metadata, vocabulary, width)

    def flush(self) -> None:
        self._leader.send("flush")
        self._kernels.flush()

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> _Program:
        self._leader.send("compile", model := self._models[cache], max_tokens)
        return _Program(self._kernels.compile(forward, cache, max_tokens), model, self._leader, self._peers)

    def move(self, cache: KvCache, pages: list[int], moves: list[tuple[int, int]]) -> None:
        self._leader.send("move", self._models[cache], pages, moves)
        self._kernels.move(cache, pages, moves)


class _GrowingMirror(_Mirror):
    def grow(
        self, logits: Callable[[ForwardBatch], torch.Tensor], levels: list[ForwardBatch], vocabulary: int, width: int
    ) -> list[Branch]:
        """Every rank has the same logits and the same noise, so each grows the same tree without being told."""
        assert isinstance(logits, _Program) and isinstance(self._kernels, DeviceDrafter)
        self._leader.send("grow", logits.model, levels, vocabulary, width)
        return self._kernels.grow(logits.own, levels, vocabulary, width)

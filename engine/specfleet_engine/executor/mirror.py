"""Repeats on every worker's shard whatever the leader does to a sharded model or to its KV cache.

Workers keep no state of requests. The page numbers and slots in a command mean the same on every rank. A command names
a model by its number: 0 for the target, and a new one for each draft that is loaded.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from specfleet_api.settings import EngineSettings
from specfleet_engine.distributed.collectives import Collectives
from specfleet_engine.executor import draft_ranks
from specfleet_engine.executor.adapter_ranks import WorkerAdapters
from specfleet_engine.executor.leader import Leader
from specfleet_engine.kernels.forward_batch import (
    WARMUP_SAMPLING,
    BeamSearch,
    Branches,
    Choices,
    ForwardBatch,
    pack_sampling,
)
from specfleet_engine.kernels.interface import (
    AttentionScores,
    Compiled,
    DeviceDrafter,
    Forward,
    Kernels,
    KvCache,
    ModelBackend,
)
from specfleet_engine.kv.offload import HostTier
from specfleet_engine.loader.draft_shards import DraftShards
from specfleet_engine.loader.rank import LoadedRank
from specfleet_engine.util.arrays import Ints

_TARGET = 0


def mirrored(kernels: Kernels, process_group: Collectives, leader: Leader, model: int) -> ModelBackend:
    """Wraps the leader's back end for one model, so that each call is also sent to the workers."""
    wrapper = _MirroredDeviceDrafter if isinstance(kernels, DeviceDrafter) else _MirroredBackend
    return wrapper(kernels, process_group, leader, model)


def mirror_tier(tier: HostTier, leader: Leader) -> None:
    """Has each call of the leader's host KV tier also sent to the workers."""
    for method in ("copy_out", "copy_in", "wait"):
        setattr(tier, method, _broadcasting(leader, method, getattr(tier, method)))


class CommandRunner:
    """Runs the leader's commands on a worker's shards."""

    def __init__(self, settings: EngineSettings, loaded_rank: LoadedRank, on_leader_node: bool) -> None:
        # It keeps parts of `loaded_rank` only, because the whole would keep the first draft in memory.
        assert loaded_rank.process_group
        self._kernels = loaded_rank.kernels
        self._process_group = loaded_rank.process_group
        self._tier = loaded_rank.tier
        self._vocabulary = loaded_rank.tokenizer.size
        self._target = loaded_rank.models_and_caches[_TARGET]
        self._drafts = DraftShards(settings, loaded_rank)
        self._adapters = WorkerAdapters(loaded_rank.models_and_caches[_TARGET][0])
        self._on_leader_node = on_leader_node
        self._programs: dict[int, Compiled] = {}
        self._sampler_not_compiled: set[int] = set()

    def run(self, command: tuple[Any, ...]) -> None:
        kernels = self._kernels
        match command:
            case "pass", model, forward_batch:
                logits = self._programs[model](forward_batch)
                if model in self._sampler_not_compiled:
                    # A worker samples only in `grow`, so it compiles the sampler here, before a request needs it.
                    self._sampler_not_compiled.remove(model)
                    kernels.sample(logits, pack_sampling([WARMUP_SAMPLING] * len(logits)), self._vocabulary, 2)()
            case "grow", model, *arguments if isinstance(kernels, DeviceDrafter):
                kernels.grow(self._programs[model], *arguments)
            case "move", model, pages, moves:
                kernels.move(self._model_and_cache(model)[1], pages, moves)
            case ("flush",):
                kernels.flush()
            case "attention_scores", model:
                _mean_attention_scores(self._programs[model], self._process_group)
            case "adapter", slot, digest:
                self._adapters.fill(slot, digest)
            case "tier", method, *arguments:
                getattr(self._tier, method)(*arguments)
            case "compile", model, max_tokens:
                self._programs[model] = kernels.compile(*self._model_and_cache(model), max_tokens)
                if isinstance(kernels, DeviceDrafter):
                    self._sampler_not_compiled.add(model)
            case _:
                raise ValueError(f"unknown command {command[0]!r}")

    def answer(self, question: tuple[Any, ...]) -> object:
        """Does this rank's part in loading a draft or an adapter. It runs on another thread, while commands go on."""
        if question[0] == "adapter":
            self._adapters.answer(*question[1:])
            return None
        if question[0] == "keep_only":
            for model in set(self._programs) - {_TARGET, *question[1]}:
                del self._programs[model]
        return draft_ranks.answer(self._drafts, question, self._on_leader_node)

    def _model_and_cache(self, model: int) -> tuple[Forward, KvCache]:
        if model == _TARGET:
            return self._target
        shard = self._drafts.loaded[model]
        return shard.model, shard.cache


def _broadcasting(leader: Leader, name: str, method: Callable[..., None]) -> Callable[..., None]:
    """Wraps a method of the host KV tier so that the workers call theirs too."""

    def call(*arguments: object) -> None:
        leader.send("tier", name, *arguments)
        method(*arguments)

    return call


def _mean_attention_scores(program: Compiled, process_group: Collectives) -> list[AttentionScores]:
    """Averages the attention scores over the ranks, each of which has averaged over its own heads."""
    local = program.attention_scores
    total = torch.from_numpy(np.concatenate([scores.ravel() for scores in local])).to(process_group.device)
    process_group.all_reduce(total)
    means = np.split(total.cpu().numpy() / process_group.size, list(accumulate(scores.size for scores in local[:-1])))
    return [mean.reshape(scores.shape) for mean, scores in zip(means, local, strict=True)]


class _MirroredProgram:
    """Implements `Compiled` on the leader, and has the workers run each pass too."""

    def __init__(self, local: Compiled, model: int, leader: Leader, process_group: Collectives) -> None:
        self.local = local
        self.model = model
        self._leader = leader
        self._process_group = process_group
        self.attention_scores: list[AttentionScores] = []

    def __call__(self, forward_batch: ForwardBatch) -> torch.Tensor:
        self._leader.send("pass", self.model, forward_batch)
        logits = self.local(forward_batch)
        self.attention_scores = []
        if forward_batch.observed_tokens is not None:
            self._leader.send("attention_scores", self.model)
            self.attention_scores = _mean_attention_scores(self.local, self._process_group)
        return logits


class _MirroredBackend:
    """Implements `ModelBackend` on the leader, and sends each call that changes state to the workers."""

    def __init__(self, kernels: Kernels, process_group: Collectives, leader: Leader, model: int) -> None:
        self._kernels = kernels
        self._process_group = process_group
        self._leader = leader
        self._model = model
        self.prefill_tokens = kernels.prefill_tokens
        self.max_scored_rows = kernels.max_scored_rows

    def sample(self, logits: torch.Tensor, sampling: Ints, vocabulary: int, width: int) -> Callable[[], Choices]:
        """Runs on the leader alone, which has every rank's logits."""
        return self._kernels.sample(logits, sampling, vocabulary, width)

    def flush(self) -> None:
        self._leader.send("flush")
        self._kernels.flush()

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> _MirroredProgram:
        self._leader.send("compile", self._model, max_tokens)
        return _MirroredProgram(
            self._kernels.compile(forward, cache, max_tokens), self._model, self._leader, self._process_group
        )

    def move(self, cache: KvCache, pages: Sequence[int], moves: list[tuple[int, int]]) -> None:
        self._leader.send("move", self._model, list(pages), moves)
        self._kernels.move(cache, pages, moves)


class _MirroredDeviceDrafter(_MirroredBackend):
    """A mirrored back end that is also a `DeviceDrafter`."""

    def grow(
        self,
        logits: Callable[[ForwardBatch], torch.Tensor],
        roots: ForwardBatch,
        search: BeamSearch,
        vocabulary: int,
        width: int,
    ) -> Branches:
        """Every rank has the same logits and the same noise, so each grows the same tree without being told."""
        assert isinstance(logits, _MirroredProgram) and isinstance(self._kernels, DeviceDrafter)
        self._leader.send("grow", logits.model, roots, search, vocabulary, width)
        return self._kernels.grow(logits.local, roots, search, vocabulary, width)

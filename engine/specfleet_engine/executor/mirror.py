"""Repeats on every worker's shard whatever the leader does to a sharded model or to its KV cache.

Workers keep no state of requests. The page numbers and slots in a command mean the same on every rank. A command names
a model by its index in `LoadedRank.models_and_caches`.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np
import torch

from specfleet_engine.distributed.collectives import Collectives
from specfleet_engine.executor.leader import Leader
from specfleet_engine.kernels.forward_batch import WARMUP_SAMPLING, Branch, ForwardBatch, SamplingMetadata, TopK
from specfleet_engine.kernels.interface import AttentionScores, Compiled, DeviceDrafter, Forward, KvCache, ModelBackend
from specfleet_engine.loader.rank import LoadedRank


def mirrored(loaded_rank: LoadedRank, leader: Leader) -> ModelBackend:
    """Wraps the leader's back end, and its host KV tier, so that each call is also sent to the workers."""
    tier = loaded_rank.tier
    if tier:
        for method in ("copy_out", "copy_in", "wait"):
            setattr(tier, method, _broadcasting(leader, method, getattr(tier, method)))
    if isinstance(loaded_rank.kernels, DeviceDrafter):
        return _MirroredDeviceDrafter(loaded_rank, leader)
    return _MirroredBackend(loaded_rank, leader)


def run_commands(loaded_rank: LoadedRank, next_command: Callable[[], tuple[Any, ...]]) -> NoReturn:
    """A worker's main loop: runs each of the leader's commands on this rank's shard."""
    kernels = loaded_rank.kernels
    process_group = loaded_rank.process_group
    programs = dict[int, Compiled]()
    assert process_group
    sampler_not_compiled = set(range(len(loaded_rank.models_and_caches)))
    while True:
        command = next_command()
        match command:
            case "pass", model, forward_batch:
                logits = programs[model](forward_batch)
                if model in sampler_not_compiled and isinstance(kernels, DeviceDrafter):
                    # A worker samples only in `grow`, so it compiles the sampler here, before a request needs it.
                    sampler_not_compiled.remove(model)
                    kernels.sample(logits, [WARMUP_SAMPLING] * len(logits), loaded_rank.tokenizer.size, 2)
            case "grow", model, *arguments if isinstance(kernels, DeviceDrafter):
                kernels.grow(programs[model], *arguments)
            case "move", model, pages, moves:
                kernels.move(loaded_rank.models_and_caches[model][1], pages, moves)
            case ("flush",):
                kernels.flush()
            case "attention_scores", model:
                _mean_attention_scores(programs[model], process_group)
            case "tier", method, *arguments:
                getattr(loaded_rank.tier, method)(*arguments)
            case "compile", model, max_tokens:
                forward, cache = loaded_rank.models_and_caches[model]
                programs[model] = kernels.compile(forward, cache, max_tokens)
            case _:
                raise ValueError(f"unknown command {command[0]!r}")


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
        if any(seq_slice.observed_tokens for seq_slice in forward_batch):
            self._leader.send("attention_scores", self.model)
            self.attention_scores = _mean_attention_scores(self.local, self._process_group)
        return logits


class _MirroredBackend:
    """Implements `ModelBackend` on the leader, and sends each call that changes state to the workers."""

    def __init__(self, loaded_rank: LoadedRank, leader: Leader) -> None:
        assert loaded_rank.process_group
        self._kernels = loaded_rank.kernels
        self._process_group = loaded_rank.process_group
        self._leader = leader
        self._models = {cache: index for index, (_, cache) in enumerate(loaded_rank.models_and_caches)}
        self.prefill_tokens = loaded_rank.kernels.prefill_tokens

    def sample(
        self, logits: torch.Tensor, sampling_metadata: list[SamplingMetadata], vocabulary: int, width: int
    ) -> list[TopK]:
        """Runs on the leader alone, which has every rank's logits."""
        return self._kernels.sample(logits, sampling_metadata, vocabulary, width)

    def flush(self) -> None:
        self._leader.send("flush")
        self._kernels.flush()

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> _MirroredProgram:
        model = self._models[cache]
        self._leader.send("compile", model, max_tokens)
        return _MirroredProgram(
            self._kernels.compile(forward, cache, max_tokens), model, self._leader, self._process_group
        )

    def move(self, cache: KvCache, pages: list[int], moves: list[tuple[int, int]]) -> None:
        self._leader.send("move", self._models[cache], pages, moves)
        self._kernels.move(cache, pages, moves)


class _MirroredDeviceDrafter(_MirroredBackend):
    """A mirrored back end that is also a `DeviceDrafter`."""

    def grow(
        self, logits: Callable[[ForwardBatch], torch.Tensor], levels: list[ForwardBatch], vocabulary: int, width: int
    ) -> list[Branch]:
        """Every rank has the same logits and the same noise, so each grows the same tree without being told."""
        assert isinstance(logits, _MirroredProgram) and isinstance(self._kernels, DeviceDrafter)
        self._leader.send("grow", logits.model, levels, vocabulary, width)
        return self._kernels.grow(logits.local, levels, vocabulary, width)

"""Checks that the ranks of a replica have loaded the same things."""

import hashlib
from pathlib import Path

import torch

from specfleet_api.settings import EngineSettings, StartupError
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.distributed.channel import RankGroup
from specfleet_engine.kernels.interface import Kernels
from specfleet_engine.loader.source import Source
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.llama import Llama


def joint_fingerprint(weights: Weights, config: ModelConfig, rank_group: RankGroup | None) -> str:
    own = weights.fingerprint(config.identity)
    return hashlib.sha256("".join(rank_group.collect(own)).encode()).hexdigest()[: len(own)] if rank_group else own


def check_alike(rank_group: RankGroup, kernels: Kernels, settings: EngineSettings, sources: list[Source]) -> None:
    """Equal settings can still find different things on two machines, such as a branch that has moved."""
    facts = {"back end": f"{type(kernels).__name__} on {kernels.device.type}"}
    for role, name, source in zip(("target", "draft"), (settings.model, settings.draft), sources, strict=False):
        # RoPE's angles are computed, so their last bits depend on the processor.
        facts |= {f"{role}'s {key}": str(value) for key, value in vars(source.whole).items() if key != "frequencies"}
        facts[f"{role}'s commit"] = "" if Path(str(name)).expanduser().is_dir() else source.folder.name
    first, *others = rank_group.collect(facts)
    for rank, other in enumerate(others, 1):
        if key := next((key for key in first if first[key] != other[key]), None):
            raise StartupError(f"the {key} is {first[key]:.80} on the leader and {other[key]:.80} on rank {rank}")


def check_same_weights(rank_group: RankGroup, models: list[Llama]) -> None:
    """By a sample of what every rank holds whole. A folder has no commit to compare."""
    samples = (torch.cat([model.table[::101].flatten().float(), model.final_norm]) for model in models)
    first, *others = rank_group.collect(
        [hashlib.sha256(sample.cpu().numpy().tobytes()).hexdigest() for sample in samples]
    )
    for rank, other in enumerate(others, 1):
        for role, ours, theirs in zip(("target", "draft"), first, other, strict=False):
            if ours != theirs:
                raise StartupError(f"the {role}'s weights on rank {rank} are not the leader's; copy them again")

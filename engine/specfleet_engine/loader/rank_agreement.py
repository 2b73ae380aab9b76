"""Checks that the ranks of a replica have loaded the same things."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch

from specfleet_api.settings import EngineSettings, StartupError
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.distributed.channel import RankGroup
from specfleet_engine.loader.opened_models import OpenedModels
from specfleet_engine.loader.source import ModelSource
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.kv_sizes import kv_token_bytes
from specfleet_engine.models.llama import Llama
from specfleet_store.weights.cache import version_of

_ROLES = ("target", "draft")
_SAMPLE_STRIDE = 101
"""Every so many rows of the embedding table are compared."""


def joint_fingerprint(weights: Weights, config: ModelConfig, rank_group: RankGroup | None) -> str:
    """Returns the target's fingerprint. With several ranks, it is the hash of their shards' fingerprints."""
    fingerprint = weights.fingerprint(config.identity)
    if not rank_group:
        return fingerprint
    return hashlib.sha256("".join(rank_group.all_gather_object(fingerprint)).encode()).hexdigest()[: len(fingerprint)]


def check_same_configs(rank_group: RankGroup, settings: EngineSettings, opened: OpenedModels) -> None:
    """Compares the ranks' back ends, model configurations and hub commits.

    Equal settings can still find different things on two machines, such as a branch that has moved.
    """
    facts = {"back end": f"{type(opened.kernels).__name__} on {opened.device.type}", "trained head": "none"}
    if opened.head:  # A worker takes only these sizes from it.
        config = opened.head.config
        kv_bytes = kv_token_bytes(config.layer, opened.dtype, opened.kv_dtype)
        facts["trained head"] = f"one of {kv_bytes} + {config.state_bytes(opened.dtype)} bytes a token"
    for role, name, source in zip(_ROLES, (settings.model, settings.draft), opened.sources, strict=False):
        facts |= model_facts(role, str(name), source)
    compare_facts(rank_group.all_gather_object(facts))


def model_facts(role: str, name: str, source: ModelSource) -> dict[str, str]:
    """Returns the configuration and the commit that this rank has found for the model `name`."""
    facts = {}
    for field, value in vars(source.full_config).items():
        if field != "frequencies":  # They are computed, so their last bits depend on the processor.
            facts[f"{role}'s {field}"] = str(value)
    is_local = Path(name).expanduser().is_dir()
    facts[f"{role}'s commit"] = "" if is_local else version_of(source.folder) or source.folder.name
    return facts


def compare_facts(facts_by_rank: list[dict[str, str]]) -> None:
    leader_facts, *others = facts_by_rank
    for rank, rank_facts in enumerate(others, 1):
        for key, expected in leader_facts.items():
            if rank_facts[key] != expected:
                raise StartupError(
                    f"the {key} is {expected:.80} on the leader and {rank_facts[key]:.80} on rank {rank}"
                )


def check_same_weights(rank_group: RankGroup, models: list[Llama]) -> None:
    """Compares a sample of the weights that are not sharded, since a local folder has no commit to compare."""
    digests_by_rank = rank_group.all_gather_object([sample_digest(model) for model in models])
    for role, digests in zip(_ROLES, zip(*digests_by_rank, strict=False), strict=False):
        compare_digests(role, digests)


def compare_digests(role: str, digests_by_rank: Sequence[str]) -> None:
    for rank, digest in enumerate(digests_by_rank):
        if digest != digests_by_rank[0]:
            raise StartupError(f"the {role}'s weights on rank {rank} are not the leader's; copy them again")


def sample_digest(model: Llama) -> str:
    sample = torch.cat([model.table[::_SAMPLE_STRIDE].flatten().float(), model.final_norm])
    return hashlib.sha256(sample.cpu().numpy().tobytes()).hexdigest()

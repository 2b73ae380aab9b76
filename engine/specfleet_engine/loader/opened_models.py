"""The first stage of loading: fetches the models, picks the back end, and fits the settings to them."""

from dataclasses import dataclass
from functools import partial

import torch

from specfleet_api.settings import DraftQuantization, EngineSettings, KvDtype, Quantization, StartupError
from specfleet_engine.distributed.channel import RankGroup
from specfleet_engine.kernels.interface import Kernels
from specfleet_engine.kv.budget import check_weights_fit
from specfleet_engine.kv.eviction_policies import EVICTION_POLICIES
from specfleet_engine.loader import memory_profile
from specfleet_engine.loader.backend_selection import (
    MakeKernels,
    check_backend,
    choose_device,
    choose_kernels,
    pass_tokens,
)
from specfleet_engine.loader.draft import check_draft, check_draft_suits, fit_draft, open_draft, shard_draft
from specfleet_engine.loader.head_source import HeadSource
from specfleet_engine.loader.model_settings import dtype_for, evictable, full_layers
from specfleet_engine.loader.source import ModelSource, check_target, memory_errors, open_source, quantise
from specfleet_engine.models.config import ModelConfig


@dataclass(frozen=True)
class OpenedModels:
    """One rank's models and the way that they will run, before any weight is read."""

    sources: list[ModelSource]
    """The target, then the draft model if there is one."""
    local_sources: list[ModelSource]
    """Those that this rank loads. A draft that cannot be sharded is the leader's alone."""
    head: HeadSource | None
    device: torch.device
    kernels: Kernels
    dtype: torch.dtype
    kv_dtype: KvDtype
    max_len: int
    """The most tokens in one sequence."""
    max_tokens: int
    """The most tokens in one forward pass."""
    free_gpu_bytes: int | None
    """What was free on the GPU before the back end took any of it. None on a CPU."""

    @property
    def target(self) -> ModelSource:
        return self.sources[0]


def open_models(
    settings: EngineSettings,
    return_attention_scores: bool,
    rank_group: RankGroup | None,
    quantization: DraftQuantization | None,
    make_kernels: MakeKernels = choose_kernels,
) -> OpenedModels:
    """Downloads the models, and makes every check that needs neither weights nor a memory plan."""
    device = choose_device(settings, rank_group.local_rank if rank_group else 0)
    if quantization is None:
        check_target(settings.model, settings.revision)
    check_draft(settings)
    evicting = return_attention_scores or settings.eviction is not None

    target_quantization = quantization or settings.quantization
    check = partial(_check_settings, settings, device, target_quantization)
    target = open_source(settings.model, settings.revision, check)
    target.full_config = target.full_config.extended_to(settings.max_model_len)
    is_leader = rank_group is None or rank_group.rank == 0
    draft, head = open_draft(settings, target, return_attention_scores, is_leader=is_leader)
    target.ranks = settings.tensor_parallel
    if evicting:
        target.full_config = evictable(settings, target.full_config)
    if draft:
        shard_draft(draft, target.ranks)
    sources = [target, draft] if draft else [target]

    free_gpu_bytes = memory_profile.free_bytes(device) if device.type == "cuda" else None
    configs = [source.config for source in sources]
    if head:
        configs.append(head.config.layer)
    with memory_errors():
        kernels = make_kernels(settings, device, configs)

    max_len = _max_len(settings, target.config)
    if draft:
        fit_draft(
            draft,
            target.tokenizer,
            kernels,
            quantization=settings.draft_quantization,
            max_len=max_len,
            evicting=evicting,
        )
    if head:
        head.quantise(settings.draft_quantization, kernels.fast_int8)
    target.quantise(target_quantization, kernels.fast_int8)
    target.full_layers = full_layers(settings, target.config)
    target.return_attention_scores = return_attention_scores or _evicts_by_attention(settings)

    return OpenedModels(
        sources=sources,
        local_sources=[source for source in sources if is_leader or source.ranks > 1],
        head=head,
        device=device,
        kernels=kernels,
        dtype=dtype_for(settings, target.config),
        kv_dtype=settings.kv_dtype,
        max_len=max_len,
        max_tokens=pass_tokens(settings, device),
        free_gpu_bytes=free_gpu_bytes,
    )


def _check_settings(
    settings: EngineSettings, device: torch.device, quantization: Quantization | DraftQuantization, target: ModelConfig
) -> None:
    """Refuses settings that do not suit the target's config, so that its weights are not downloaded in vain."""
    target = target.extended_to(settings.max_model_len)
    shard = target.shard(settings.tensor_parallel)
    dtype = dtype_for(settings, target)
    check_backend(settings, device, [shard])
    smallest, int8 = quantise(shard, quantization, fast_int8=True)
    check_weights_fit(settings, device, smallest.weight_bytes(dtype, int8))
    full_layers(settings, target)
    _max_len(settings, evictable(settings, target) if settings.eviction else target)
    check_draft_suits(settings, target, dtype)


def _max_len(settings: EngineSettings, target: ModelConfig) -> int:
    max_len = settings.max_model_len or target.max_positions
    if max_len > target.max_positions:
        raise StartupError(f"the maximum model length is {max_len}, but the model has {target.max_positions}")
    return max_len


def _evicts_by_attention(settings: EngineSettings) -> bool:
    return settings.eviction is not None and EVICTION_POLICIES[settings.eviction]().window != 0

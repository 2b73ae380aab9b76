"""What an engine would load, from the settings of its pod and the models' configs."""

import sys
from dataclasses import dataclass, replace

import torch
from huggingface_hub import HfFileSystem

from specfleet_api.resource import Spec
from specfleet_api.settings import Device, EngineSettings
from specfleet_cli.plan.errors import PlanError
from specfleet_engine.checkpoint.gguf_file import GgufFile
from specfleet_engine.checkpoint.hub import fetch_config_files, find_local, hub_file, names_gguf, served_commit
from specfleet_engine.checkpoint.hub_errors import with_retries
from specfleet_engine.kernels.cpu.backend import CpuKernels
from specfleet_engine.kernels.kv_layout import KvLayout
from specfleet_engine.loader.backend_selection import pass_tokens
from specfleet_engine.loader.head_source import HeadSource
from specfleet_engine.loader.model_settings import dtype_for, evictable, full_layers
from specfleet_engine.loader.source import quantise, read_checkpoint_config
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.head_config import DFlashConfig, HeadConfig, MedusaConfig
from specfleet_engine.models.hf_config import gguf_config
from specfleet_engine.models.kv_sizes import kv_layout, kv_token_bytes
from specfleet_engine.models.lora import lora_bytes
from specfleet_engine.models.registry import check_dtype
from specfleet_engine.scheduling.compaction import KvBudget
from specfleet_operator.runtimes.specfleet import engine_settings
from specfleet_store.weights.url import is_url

_FAST_INT8 = True
"""Both the CPU and the CUDA kernels have a fast int8 matrix product, so `auto` may choose int8."""


@dataclass(frozen=True)
class Shard:
    """The first tensor-parallel rank's part of one model."""

    config: ModelConfig
    dtype: torch.dtype
    int8: bool
    kv: KvLayout
    """How its KV lies in this rank's pages."""
    head: HeadConfig | None = None
    adapter_bytes: int = 0
    """The room that a target keeps for LoRA adapters."""

    @property
    def token_bytes(self) -> int:
        """The bytes of KV cache that one token takes on this rank, while it is inside every sliding window."""
        return self.kv.sequence_bytes(1)

    @property
    def weight_bytes(self) -> int:
        return (self.head or self.config).weight_bytes(self.dtype, self.int8) + self.adapter_bytes

    @property
    def max_depth(self) -> int:
        """The deepest chain that this draft can propose. Medusa has one head for each level."""
        if isinstance(self.head, DFlashConfig):
            return self.head.max_depth
        return self.head.heads if isinstance(self.head, MedusaConfig) else sys.maxsize


@dataclass(frozen=True)
class Layout:
    """The settings and model shards of one engine or one draft worker."""

    settings: EngineSettings
    shards: list[Shard]
    """The target, then the draft if the engine holds it. A draft worker has only its draft."""
    max_len: int

    @property
    def device(self) -> torch.device:
        return torch.device(self.settings.device)

    @property
    def pass_tokens(self) -> int:
        """The most tokens in one forward pass."""
        return pass_tokens(self.settings, self.device)

    @property
    def prefill_tokens(self) -> int:
        """The most prompt tokens in one forward pass."""
        return min(self.pass_tokens, CpuKernels.prefill_tokens) if self.device.type == "cpu" else self.pass_tokens

    def cached_tokens(self, tokens: int) -> int:
        """Returns how many of a sequence's tokens stay in the KV cache after eviction."""
        return min(tokens, KvBudget(self.settings.kv_budget, self.settings.kv_ratio or 0).max_tokens(tokens))


def fetch_config(model: str, revision: str | None) -> ModelConfig:
    """Reads a model's config, without downloading its weights, unless a store keeps both in one file."""
    if names_gguf(model) and not find_local(model) and not is_url(model):
        return with_retries(lambda: _gguf_on_hub(model, revision), model, revision)
    return read_checkpoint_config(fetch_config_files(model, revision))


def _gguf_on_hub(model: str, revision: str | None) -> ModelConfig:
    """Reads the config from a GGUF file's header, which is all that is downloaded."""
    repository, name = hub_file(model)
    # Unlike `HfFileSystem`, this tells a missing file from a gated repository or a wrong revision.
    commit = served_commit(repository, name, revision)
    return gguf_config(GgufFile(model, lambda: HfFileSystem().open(f"{repository}@{commit}/{name}")))


def engine_layout(spec: Spec, target: ModelConfig, draft: ModelConfig | None) -> Layout:
    """Lays out an engine: the target, and the draft model unless a draft pool runs it."""
    settings = engine_settings(spec, None if spec.pool else spec.draft)
    target = target.extended_to(settings.max_model_len)
    target = evictable(settings, target) if settings.eviction else target
    ranks = settings.tensor_parallel
    dtype = dtype_for(settings, target)
    max_len = settings.max_model_len or target.max_positions
    if max_len > target.max_positions:
        raise PlanError(f"spec.target.maxModelLen is {max_len}, but the model has {target.max_positions}")
    config, int8 = quantise(target.shard(ranks), settings.quantization, _FAST_INT8)
    kv = kv_layout(config, dtype, settings.kv_dtype, full_layers(settings, config), max_len=max_len)
    adapter_bytes = lora_bytes(target, dtype, settings.slots, settings.max_adapter_rank, ranks)
    shards = [Shard(config, dtype, int8, kv, adapter_bytes=adapter_bytes)]
    if draft and settings.draft:
        check_dtype(draft, dtype)
        draft_ranks = ranks if ranks in draft.splits else 1
        config, int8 = quantise(draft.shard(draft_ranks), settings.draft_quantization, _FAST_INT8)
        shards.append(Shard(config, dtype, int8, kv_layout(config, dtype, settings.kv_dtype, max_len=max_len)))
    return Layout(settings, shards, max_len)


def with_head(layout: Layout, head: HeadSource) -> Layout:
    """Adds a trained head to a layout that has only its target. The target then caches hidden states."""
    (target,) = layout.shards
    settings = layout.settings
    head.quantise(settings.draft_quantization, _FAST_INT8)
    config = head.config
    dtype = target.dtype
    state_bytes = config.state_bytes(dtype)
    token_bytes = 0 if isinstance(config, MedusaConfig) else kv_token_bytes(config.layer, dtype, settings.kv_dtype)
    precise = full_layers(settings, target.config)
    kv = kv_layout(target.config, dtype, settings.kv_dtype, precise, max_len=layout.max_len, state_bytes=state_bytes)
    head_shard = Shard(config.layer, dtype, head.int8, KvLayout.single([token_bytes]), head=config)
    return replace(layout, shards=[replace(target, kv=kv), head_shard])


def worker_layout(spec: Spec, draft: ModelConfig) -> Layout:
    """Lays out one worker of the draft pool."""
    assert spec.draft and spec.pool
    device = Device(spec.pool.device or spec.device)
    settings = EngineSettings(spec.draft.model, dtype=spec.target.dtype, device=device, kv_size=spec.pool.kv_size)
    dtype = dtype_for(settings, draft)
    draft, int8 = quantise(draft.extended_to(spec.target.max_model_len), spec.draft.quantization, _FAST_INT8)
    max_len = min(spec.target.max_model_len or draft.max_positions, draft.max_positions)
    return Layout(settings, [Shard(draft, dtype, int8, kv_layout(draft, dtype, max_len=max_len))], max_len)

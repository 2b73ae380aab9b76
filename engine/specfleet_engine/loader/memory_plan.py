"""The second stage of loading: divides the memory between the weights, the KV pool and the host tier."""

from dataclasses import dataclass, replace

from specfleet_api.settings import EngineSettings
from specfleet_engine.kernels.kv_layout import KvLayout
from specfleet_engine.kv.budget import HostTierSize, PoolSize, size_host_tier, size_pool
from specfleet_engine.loader.kv_caches import source_layout
from specfleet_engine.loader.opened_models import OpenedModels
from specfleet_engine.models.kv_sizes import kv_token_bytes
from specfleet_engine.models.lora import lora_bytes


@dataclass(frozen=True)
class MemoryPlan:
    """What one rank will allocate."""

    weight_bytes: int
    layouts: list[KvLayout]
    """The target's, then the draft's or the head's."""
    pool_size: PoolSize
    host_tier: HostTierSize | None

    def with_working_memory(self, settings: EngineSettings, opened: OpenedModels, working_bytes: int) -> "MemoryPlan":
        """Sizes the pool again, given what the passes were measured to take of a GPU beside the weights."""
        pool_size = _size_pool(settings, opened, self.weight_bytes, self.layouts, working_bytes=working_bytes)
        return replace(self, pool_size=pool_size)


def plan_memory(settings: EngineSettings, opened: OpenedModels) -> MemoryPlan:
    """Plans from the configurations alone, and refuses what cannot fit."""
    dtype = opened.dtype
    weight_bytes = sum(source.weight_bytes(dtype) for source in opened.local_sources)
    target = opened.target
    weight_bytes += lora_bytes(target.full_config, dtype, settings.slots, settings.max_adapter_rank, target.ranks)
    state_bytes = opened.head.config.state_bytes(dtype) if opened.head else 0
    layouts = [source_layout(target, dtype, opened.kv_dtype, max_len=opened.max_len, state_bytes=state_bytes)]
    layouts += [source_layout(draft, dtype, opened.kv_dtype, max_len=opened.max_len) for draft in opened.sources[1:]]
    if opened.head:
        weight_bytes += opened.head.weight_bytes(dtype)
        layouts.append(KvLayout.single([kv_token_bytes(opened.head.config.layer, dtype, opened.kv_dtype)]))
    pool_size = _size_pool(settings, opened, weight_bytes, layouts, working_bytes=0)
    page_tokens = pool_size.page_tokens(layouts[0].token_bytes)
    host_tier = size_host_tier(settings, target.config, dtype, layouts[0], page_tokens=page_tokens)
    return MemoryPlan(weight_bytes, layouts, pool_size, host_tier)


def _size_pool(
    settings: EngineSettings, opened: OpenedModels, weight_bytes: int, layouts: list[KvLayout], *, working_bytes: int
) -> PoolSize:
    return size_pool(
        settings,
        opened.device,
        layouts,
        weight_bytes=weight_bytes,
        max_len=opened.max_len,
        pass_tokens=opened.max_tokens,
        working_bytes=working_bytes,
        free_bytes=opened.free_gpu_bytes,
    )

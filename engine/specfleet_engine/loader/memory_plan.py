"""The second stage of loading: divides the memory between the weights, the KV pool and the host tier."""

from dataclasses import dataclass, replace

from specfleet_api.settings import EngineSettings
from specfleet_engine.kv.budget import HostTierSize, PoolSize, plan_host, plan_pool
from specfleet_engine.loader.opened_models import OpenedModels


@dataclass(frozen=True)
class MemoryPlan:
    """What one rank will allocate."""

    weight_bytes: int
    token_bytes: list[int]
    """What a token takes of the target's pages, then of the draft's or the head's."""
    pool_size: PoolSize
    host_tier: HostTierSize | None

    def with_working_memory(self, settings: EngineSettings, opened: OpenedModels, working_bytes: int) -> "MemoryPlan":
        """Sizes the pool again, given what the passes were measured to take of a GPU beside the weights."""
        pool_size = _size_pool(settings, opened, self.weight_bytes, self.token_bytes, working_bytes=working_bytes)
        return replace(self, pool_size=pool_size)


def plan_memory(settings: EngineSettings, opened: OpenedModels) -> MemoryPlan:
    """Plans from the configurations alone, and refuses what cannot fit."""
    dtype = opened.dtype
    weight_bytes = sum(source.weight_bytes(dtype) for source in opened.local_sources)
    token_bytes = [source.token_bytes(dtype, opened.kv_dtype) for source in opened.sources]
    if opened.head:
        weight_bytes += opened.head.weight_bytes(dtype)
        token_bytes[0] += opened.head.config.state_bytes(dtype)
        token_bytes.append(opened.head.config.layer.token_bytes(dtype, opened.kv_dtype))
    pool_size = _size_pool(settings, opened, weight_bytes, token_bytes, working_bytes=0)
    host_tier = plan_host(
        settings,
        opened.target.config,
        dtype,
        token_bytes=token_bytes[0],
        page_tokens=pool_size.page_tokens(token_bytes[0]),
    )
    return MemoryPlan(weight_bytes, token_bytes, pool_size, host_tier)


def _size_pool(
    settings: EngineSettings, opened: OpenedModels, weight_bytes: int, token_bytes: list[int], *, working_bytes: int
) -> PoolSize:
    return plan_pool(
        settings,
        opened.device,
        weight_bytes=weight_bytes,
        token_bytes=token_bytes,
        max_len=opened.max_len,
        working_bytes=working_bytes,
        free_bytes=opened.free_gpu_bytes,
    )

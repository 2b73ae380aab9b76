"""How many bytes the pool gets, and how they are cut into pages."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from specfleet_api.settings import EngineSettings, KvDtype, StartupError
from specfleet_api.util.quantity import format_bytes
from specfleet_engine.kernels.interface import BLOCK_TOKENS
from specfleet_engine.kernels.kv_layout import KvLayout
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.kv_sizes import kv_token_bytes
from specfleet_engine.util import host

_CPU_DEFAULT_BYTES = 2 << 30
"""The pool's size on a CPU, if the settings give none."""


@dataclass(frozen=True)
class PoolSize:
    """The KV pool's size. A page has the same bytes for every model, and so a different number of tokens."""

    pages: int
    page_bytes: int

    def page_tokens(self, token_bytes: int) -> int:
        """Returns how many of a model's tokens a page holds, in whole blocks of `BLOCK_TOKENS`."""
        return self.page_bytes // (BLOCK_TOKENS * token_bytes) * BLOCK_TOKENS


class HostTierSize(NamedTuple):
    """The size and the format of one rank's host tier."""

    pages: int
    page_bytes: int
    kv_dtype: KvDtype
    """With `auto`, pages are copied as they are."""


def size_pool(
    settings: EngineSettings,
    device: torch.device,
    layouts: list[KvLayout],
    *,
    weight_bytes: int,
    max_len: int,
    pass_tokens: int,
    working_bytes: int = 0,
    free_bytes: int | None = None,
    total_bytes: int | None = None,
) -> PoolSize:
    """Sizes one rank's KV pool, and refuses what cannot fit. `layouts` is for each model, the target first.

    On a GPU, the default size is min(memory_fraction * total_bytes, free_bytes) - weight_bytes - working_bytes, where
    `working_bytes` is what passes take beside the weights, and `free_bytes` what other processes have left.
    `total_bytes` is given to size a pool for another machine's GPU or host.
    """
    target = layouts[0]
    # A page has room for a block of every model, and the target fills it.
    page_tokens = BLOCK_TOKENS * -(-max(layout.token_bytes for layout in layouts) // target.token_bytes)
    page_bytes = page_tokens * target.token_bytes
    request_bytes = target.sequence_pages(max_len, page_tokens, pass_tokens) * page_bytes
    available_bytes = _rank_bytes(settings, device, total_bytes)
    if device.type == "cuda":
        if free_bytes is not None:
            available_bytes = min(available_bytes, free_bytes)
        default_bytes = available_bytes - weight_bytes - working_bytes
        tier_bytes = 0
    else:
        default_bytes = _CPU_DEFAULT_BYTES
        tier_bytes = (settings.host_bytes or 0) // settings.local_ranks
    pool_bytes = max(default_bytes, request_bytes) if settings.kv_bytes is None else settings.kv_bytes
    if pool_bytes < request_bytes:
        rate = "with its sliding window" if target.slides else f"at {format_bytes(target.token_bytes)} a token"
        raise StartupError(
            f"a KV pool of {format_bytes(pool_bytes)} cannot hold one request of {max_len} tokens, which takes"
            f" {format_bytes(request_bytes)} {rate}; raise the KV size or lower the maximum model length"
        )
    needed_bytes = weight_bytes + working_bytes + tier_bytes + pool_bytes
    if needed_bytes > available_bytes:
        others = f", {format_bytes(working_bytes)} of working memory" if working_bytes else ""
        others += f", a host tier of {format_bytes(tier_bytes)}" if tier_bytes else ""
        raise StartupError(
            f"too little memory: {format_bytes(weight_bytes)} of weights{others} and a KV pool of"
            f" {format_bytes(pool_bytes)} need {format_bytes(needed_bytes)}, and {format_bytes(available_bytes)} may be"
            f" used on {device.type}; give it more, or lower the KV size and the maximum model length"
        )
    return PoolSize(pool_bytes // page_bytes, page_bytes)


def check_weights_fit(settings: EngineSettings, device: torch.device, weight_bytes: int) -> None:
    """Refuses weights that one rank cannot hold even without a KV pool."""
    available_bytes = _rank_bytes(settings, device)
    if weight_bytes > available_bytes:
        raise StartupError(
            f"too little memory: the weights alone need {format_bytes(weight_bytes)}, and"
            f" {format_bytes(available_bytes)} may be used on {device.type}; give it more, or choose a smaller model"
        )


def _rank_bytes(settings: EngineSettings, device: torch.device, total_bytes: int | None = None) -> int:
    """Returns the memory that one rank may use of its GPU, or of the host."""
    if device.type == "cuda":
        return int((total_bytes or torch.cuda.mem_get_info(device)[1]) * settings.memory_fraction)
    return (total_bytes or host.memory_bytes()) // settings.local_ranks


def size_host_tier(
    settings: EngineSettings,
    config: ModelConfig,
    dtype: torch.dtype,
    layout: KvLayout,
    *,
    page_tokens: int,
    total_bytes: int | None = None,
) -> HostTierSize | None:
    """Sizes one rank's host tier, for a target that has this layout in the pool. Returns None without a tier."""
    tier_bytes = settings.host_bytes
    if tier_bytes is None:
        return None
    kv_dtype = settings.host_offload_dtype
    token_bytes = layout.token_bytes
    tier_token_bytes = kv_token_bytes(config, dtype, kv_dtype) // config.layers * max(map(len, layout.groups))
    if kv_dtype == KvDtype.AUTO or (kv_dtype == settings.kv_dtype and tier_token_bytes == token_bytes):
        kv_dtype = KvDtype.AUTO
        tier_token_bytes = token_bytes
    elif tier_token_bytes >= token_bytes:
        groups = len(layout.groups)
        raise StartupError(
            f"a host tier in {kv_dtype} takes {format_bytes(groups * tier_token_bytes)} a token, and the pool"
            f" {format_bytes(groups * token_bytes)}; give it a smaller format, or the pool's own with auto"
        )
    page_bytes = page_tokens * tier_token_bytes
    all_ranks_page_bytes = page_bytes * settings.local_ranks
    if tier_bytes < all_ranks_page_bytes:
        raise StartupError(
            f"a host tier of {format_bytes(tier_bytes)} cannot hold one page of {format_bytes(all_ranks_page_bytes)}"
        )
    available_bytes = total_bytes or host.memory_bytes()
    if tier_bytes > available_bytes:
        raise StartupError(
            f"too little memory: the host tier is {format_bytes(tier_bytes)},"
            f" and {format_bytes(available_bytes)} may be used"
        )
    return HostTierSize(tier_bytes // all_ranks_page_bytes, page_bytes, kv_dtype)

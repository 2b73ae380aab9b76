"""How many bytes the pool gets, and how they are cut into pages."""

from dataclasses import dataclass

import torch

from specfleet_api.settings import EngineSettings, KvDtype, StartupError
from specfleet_api.util.quantity import format_bytes
from specfleet_engine.kernels.interface import BLOCK_TOKENS
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.util import host

_CPU_DEFAULT_BYTES = 2 << 30


@dataclass(frozen=True)
class PoolSize:
    pages: int
    page_bytes: int

    def page_tokens(self, token_bytes: int) -> int:
        """Each model fits as many whole blocks into a page as it can."""
        return self.page_bytes // (BLOCK_TOKENS * token_bytes) * BLOCK_TOKENS


def plan_pool(
    settings: EngineSettings,
    device: torch.device,
    weight_bytes: int,
    token_bytes: list[int],
    max_len: int,
    working_bytes: int = 0,
    free_bytes: int | None = None,
    total_bytes: int | None = None,
) -> PoolSize:
    """Refuses what cannot fit. `token_bytes` is for each model, the target first.

    On a GPU, `working_bytes` is what passes take beside the weights, and `free_bytes` what other processes have left.
    `total_bytes` is the memory of another machine's GPU or host, to size a pool for that one.
    """
    page_bytes = BLOCK_TOKENS * max(token_bytes)
    request_bytes = -(-max_len // PoolSize(0, page_bytes).page_tokens(token_bytes[0])) * page_bytes
    if device.type == "cuda":
        available = int((total_bytes or torch.cuda.mem_get_info(device)[1]) * settings.memory_fraction)
        available = available if free_bytes is None else min(available, free_bytes)
        default = available - weight_bytes - working_bytes
    else:
        available, default = (total_bytes or host.memory_bytes()) // settings.local_ranks, _CPU_DEFAULT_BYTES
    size = max(default, request_bytes) if settings.kv_bytes is None else settings.kv_bytes
    if size < request_bytes:
        raise StartupError(
            f"a KV pool of {format_bytes(size)} cannot hold one request of {max_len} tokens, which takes"
            f" {format_bytes(request_bytes)} at {format_bytes(token_bytes[0])} a token;"
            " raise the KV size or lower the maximum model length"
        )
    tier_bytes = 0 if device.type == "cuda" else (settings.host_bytes or 0) // settings.local_ranks
    if (needed := weight_bytes + working_bytes + tier_bytes + size) > available:
        working = f", {format_bytes(working_bytes)} of working memory" if working_bytes else ""
        working += f", a host tier of {format_bytes(tier_bytes)}" if tier_bytes else ""
        raise StartupError(
            f"too little memory: {format_bytes(weight_bytes)} of weights{working} and a KV pool of {format_bytes(size)}"
            f" need {format_bytes(needed)}, and {format_bytes(available)} may be used on {device.type};"
            " give it more, or lower the KV size and the maximum model length"
        )
    return PoolSize(size // page_bytes, page_bytes)


def plan_host(
    settings: EngineSettings,
    config: ModelConfig,
    dtype: torch.dtype,
    token_bytes: int,
    page_tokens: int,
    total_bytes: int | None = None,
) -> tuple[int, int, KvDtype] | None:
    """The host tier's pages, the bytes of each and its format, for a target that takes `token_bytes` in the pool."""
    if (size := settings.host_bytes) is None:
        return None
    kind, packed = settings.host_offload_dtype, config.token_bytes(dtype, settings.host_offload_dtype)
    if kind == KvDtype.AUTO or (kind == settings.kv_dtype and packed == token_bytes):
        kind, packed = KvDtype.AUTO, token_bytes
    elif packed >= token_bytes:
        raise StartupError(
            f"a host tier in {kind} takes {format_bytes(packed)} a token, and the pool {format_bytes(token_bytes)};"
            " give it a smaller format, or the pool's own with auto"
        )
    page_bytes = page_tokens * packed
    if size < (each := page_bytes * settings.local_ranks):
        raise StartupError(f"a host tier of {format_bytes(size)} cannot hold one page of {format_bytes(each)}")
    if size > (available := total_bytes or host.memory_bytes()):
        raise StartupError(
            f"too little memory: the host tier is {format_bytes(size)}, and {format_bytes(available)} may be used"
        )
    return size // each, page_bytes, kind

"""Predicts whether a layout fits, using the engine's own KV budget, and how many sequences its pool holds."""

import sys
from dataclasses import dataclass

from specfleet_api.settings import StartupError
from specfleet_api.util.quantity import format_bytes
from specfleet_cli.plan.hardware import Hardware
from specfleet_cli.plan.layout import Layout
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES
from specfleet_engine.kernels.interface import gpu_scored_rows
from specfleet_engine.kv.budget import PoolSize, size_host_tier, size_pool
from specfleet_engine.kv.eviction_policies import EVICTION_POLICIES
from specfleet_engine.loader.memory_profile import MARGIN_BYTES
from specfleet_engine.models.config import ModelConfig

_PROCESS_BYTES = 440 << 20
"""Python, PyTorch's CPU build, the servers, a tokenizer and the allocator's slack. Measured with SmolLM2."""
_CUDA_CONTEXT_BYTES = 600 << 20
"""What CUDA itself takes of a GPU. It is assumed, not measured."""
_FLOAT_BYTES = 4
_TREE_ROWS = 32
"""About the most tokens that adaptive draft trees put in a pass on a CPU. More would cost more than they gain."""


@dataclass(frozen=True)
class MemoryPrediction:
    """The predicted memory of one GPU or of one CPU pod: the fullest, if a replica has several.

    The field names are keys of the JSON output.
    """

    weight_bytes: int
    draft_bytes: int
    kv_bytes: int | None
    """None if the engine would refuse to start."""
    host_tier_bytes: int
    """On a GPU this is the pod's memory, and no part of the total."""
    working_bytes: int
    process_bytes: int
    total_bytes: int | None
    token_bytes: list[int]
    """One token's KV on one rank, for each model."""
    budget: PoolSize | None
    problem: str | None
    """Why it does not fit. None if it does."""


def predict_memory(
    layout: Layout, hardware: Hardware, *, pod_bytes: int | None, context: int, tokens_each: int
) -> MemoryPrediction:
    """Adds up the memory of a layout on a device.

    `pod_bytes` limits host memory. In a step, each sequence has `context` tokens cached and verifies `tokens_each`.
    """
    first, *drafts = layout.shards
    gpu = hardware.is_gpu
    ranks = 1 if gpu else layout.settings.local_ranks  # a GPU holds one rank, and a CPU pod all of its own
    host_tier = layout.settings.host_bytes or 0
    working = _gpu_working_bytes(layout) if gpu else 0
    budget = None
    problem = None
    try:
        budget = _budget(layout, hardware, working, pod_bytes)
    except StartupError as error:
        problem = str(error)
    if gpu:
        process = _CUDA_CONTEXT_BYTES
    else:
        working = ranks * _cpu_working_bytes(layout, budget, context, tokens_each) if budget else 0
        process = ranks * _PROCESS_BYTES
    weights = ranks * first.weight_bytes
    draft = sum(shard.weight_bytes * min(ranks, shard.config.ranks) for shard in drafts)
    kv = None
    total = None
    if budget:
        kv = ranks * budget.pages * budget.page_bytes
        total = weights + draft + kv + working + process + (0 if gpu else host_tier)
        if hardware.memory_bytes and total > hardware.memory_bytes:
            problem = (
                f"the engine's own check passes, but with its process and working memory it needs {format_bytes(total)}"
                f" of {format_bytes(hardware.memory_bytes)}; give it more, or lower the KV size"
            )
    return MemoryPrediction(
        weight_bytes=weights,
        draft_bytes=draft,
        kv_bytes=kv,
        host_tier_bytes=host_tier,
        working_bytes=working,
        process_bytes=process,
        total_bytes=total,
        token_bytes=_token_bytes(layout),
        budget=budget,
        problem=problem,
    )


def sequences_in_pool(layout: Layout, budget: PoolSize, tokens: int, *, with_draft: bool) -> int:
    """Returns how many sequences of that length the KV pool holds, with or without a local draft's KV."""
    shards = layout.shards if with_draft else layout.shards[:1]
    cached = layout.cached_tokens(tokens)
    layouts = [shard.kv for shard in shards if shard.token_bytes]
    return budget.pages // sum(kv.sequence_pages(cached, budget.page_tokens(kv.token_bytes)) for kv in layouts)


def _token_bytes(layout: Layout) -> list[int]:
    return [shard.token_bytes for shard in layout.shards]


def _budget(layout: Layout, hardware: Hardware, working_bytes: int, pod_bytes: int | None) -> PoolSize:
    """Sizes the KV pool as the engine would. Raises `StartupError` where the engine would refuse to start."""
    settings = layout.settings
    first = layout.shards[0]
    total = hardware.memory_bytes or sys.maxsize
    weights = sum(shard.weight_bytes for shard in layout.shards)
    # The engine makes its profile run, and so counts working memory, only when it sizes the pool itself.
    counted = working_bytes if settings.kv_bytes is None else 0
    free = max(0, total - _CUDA_CONTEXT_BYTES)
    budget = size_pool(
        settings,
        layout.device,
        [shard.kv for shard in layout.shards],
        weight_bytes=weights,
        max_len=layout.max_len,
        pass_tokens=layout.pass_tokens,
        working_bytes=counted,
        free_bytes=free,
        total_bytes=total,
    )
    page_tokens = budget.page_tokens(first.kv.token_bytes)
    host_bytes = pod_bytes or sys.maxsize
    size_host_tier(settings, first.config, first.dtype, first.kv, page_tokens=page_tokens, total_bytes=host_bytes)
    return budget


def _gpu_working_bytes(layout: Layout) -> int:
    """Estimates activations and logits on a GPU, where every buffer is allocated for the largest pass."""
    floats = sum(_activations(shard.config) for shard in layout.shards)
    eviction = layout.settings.eviction
    if eviction and EVICTION_POLICIES[eviction]().window != 0:
        floats += layout.max_len + MAX_TREE_NODES  # the attention scores that the eviction policy reads
    scored = min(layout.pass_tokens, gpu_scored_rows(layout.settings.max_sequences))
    logits = sum(_logits(shard.config) for shard in layout.shards)
    return _FLOAT_BYTES * (layout.pass_tokens * floats + scored * logits) + MARGIN_BYTES


def _cpu_working_bytes(layout: Layout, budget: PoolSize, context: int, tokens_each: int) -> int:
    """Estimates activations and logits on a CPU, where a buffer takes memory only once it is written."""
    max_sequences = layout.settings.max_sequences
    plain = min(max_sequences, sequences_in_pool(layout, budget, context, with_draft=False))
    drafted = min(max_sequences, sequences_in_pool(layout, budget, context, with_draft=True))
    scored = min(max(plain * tokens_each, _TREE_ROWS), layout.pass_tokens)
    floats = scored * layout.shards[0].config.vocabulary  # sampling copies the logits
    # The target prefills in chunks. A draft may catch up with the whole batch at once.
    for shard, rows in zip(layout.shards, (layout.prefill_tokens + scored, drafted * context), strict=False):
        floats += min(rows, layout.pass_tokens) * _activations(shard.config) + scored * _logits(shard.config)
    return _FLOAT_BYTES * floats


def _activations(config: ModelConfig) -> int:
    """Counts one token's activation floats in a layer. Every layer reuses the same buffers."""
    experts_inner = config.experts.chosen * config.experts.intermediate if config.experts else 0
    inner = max(config.intermediate, experts_inner)
    return 4 * config.hidden + 2 * (config.heads + config.kv_heads) * config.head_dim + 2 * inner


def _logits(config: ModelConfig) -> int:
    """Counts one token's logit floats on a rank: its own slice, and all ranks' twice (gathered, then reordered)."""
    return config.logits * (1 if config.ranks == 1 else 1 + 2 * config.ranks)

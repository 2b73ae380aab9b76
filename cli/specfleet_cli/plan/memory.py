"""Whether a layout fits, by the engine's own budget, and how many sequences its pool holds."""

import sys
from dataclasses import dataclass

from specfleet_api.settings import StartupError
from specfleet_api.util.quantity import format_bytes
from specfleet_cli.plan.hardware import Hardware
from specfleet_cli.plan.layout import Layout
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES
from specfleet_engine.kv.budget import PoolSize, plan_host, plan_pool
from specfleet_engine.kv.eviction_policies import EVICTION_POLICIES
from specfleet_engine.loader.memory_profile import MARGIN_BYTES
from specfleet_engine.models.config import ModelConfig

_PROCESS_BYTES = 440 << 20
"""Python, PyTorch's CPU build, the servers, a tokenizer and the allocator's slack. Measured with SmolLM2."""
_CUDA_CONTEXT_BYTES = 600 << 20
"""Assumed."""
_FLOAT_BYTES = 4
_TREE_ROWS = 32
"""About where a CPU's passes get too dear for adaptive trees to grow further."""


@dataclass(frozen=True)
class Memory:
    """Of one GPU or, on a CPU, of one pod. Where a replica has several, it is the fullest."""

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


def predict_memory(layout: Layout, hardware: Hardware, pod_bytes: int | None, context: int, tokens_each: int) -> Memory:
    """`pod_bytes` limits host memory. In a step, each sequence has `context` tokens and scores `tokens_each`."""
    settings, (first, *others), gpu = layout.settings, layout.shards, hardware.is_gpu
    copies, tier = 1 if gpu else settings.local_ranks, settings.host_bytes or 0
    working, budget, problem = _gpu_working_bytes(layout) if gpu else 0, None, None
    try:
        budget = _budget(layout, hardware, working, pod_bytes)
    except StartupError as error:
        problem = str(error)
    if gpu:
        process = _CUDA_CONTEXT_BYTES
    else:
        working = copies * _cpu_working_bytes(layout, budget, context, tokens_each) if budget else 0
        process = copies * _PROCESS_BYTES
    weights = copies * first.weight_bytes
    draft = sum(shard.weight_bytes * min(copies, shard.config.ranks) for shard in others)
    kv = total = None
    if budget:
        kv = copies * budget.pages * budget.page_bytes
        total = weights + draft + kv + working + process + (0 if gpu else tier)
        if hardware.memory_bytes and total > hardware.memory_bytes:
            problem = (
                f"the engine's own check passes, but with its process and working memory it needs {format_bytes(total)}"
                f" of {format_bytes(hardware.memory_bytes)}; give it more, or lower the KV size"
            )
    return Memory(weights, draft, kv, tier, working, process, total, _token_bytes(layout), budget, problem)


def sequences(layout: Layout, budget: PoolSize, tokens: int, models: int | None = None) -> int:
    """How many of that length the pool holds, with KV for the first `models` of the layout's, or for all."""
    pages = (-(-layout.kept(tokens) // budget.page_tokens(size)) for size in _token_bytes(layout)[:models] if size)
    return budget.pages // sum(pages)


def _token_bytes(layout: Layout) -> list[int]:
    return [shard.token_bytes for shard in layout.shards]


def _budget(layout: Layout, hardware: Hardware, working_bytes: int, pod_bytes: int | None) -> PoolSize:
    settings, first, total = layout.settings, layout.shards[0], hardware.memory_bytes or sys.maxsize
    weights = sum(shard.weight_bytes for shard in layout.shards)
    counted = working_bytes if settings.kv_bytes is None else 0  # the engine rehearses only to size the pool itself
    free = max(0, total - _CUDA_CONTEXT_BYTES)
    budget = plan_pool(settings, layout.device, weights, _token_bytes(layout), layout.max_len, counted, free, total)
    page_tokens = budget.page_tokens(first.token_bytes)
    plan_host(settings, first.config, first.dtype, first.token_bytes, page_tokens, pod_bytes or sys.maxsize)
    return budget


def _gpu_working_bytes(layout: Layout) -> int:
    """Every buffer is allocated for the largest pass."""
    floats = sum(_activations(shard.config) + _logits(shard.config) for shard in layout.shards)
    if (eviction := layout.settings.eviction) and EVICTION_POLICIES[eviction]().window != 0:
        floats += layout.max_len + MAX_TREE_NODES  # the tallies
    return _FLOAT_BYTES * layout.pass_tokens * floats + MARGIN_BYTES


def _cpu_working_bytes(layout: Layout, budget: PoolSize, context: int, tokens_each: int) -> int:
    """A buffer takes memory only as far as it has been written. Drawing takes a copy of the logits."""
    plain, drafted = (min(layout.settings.max_sequences, sequences(layout, budget, context, n)) for n in (1, None))
    scored = min(max(plain * tokens_each, _TREE_ROWS), layout.pass_tokens)
    floats = scored * layout.shards[0].config.vocabulary
    # The target reads prompts a stretch at a time. A draft may catch up with the whole batch at once.
    for shard, rows in zip(layout.shards, (layout.prefill_tokens + scored, drafted * context), strict=False):
        floats += min(rows, layout.pass_tokens) * _activations(shard.config) + scored * _logits(shard.config)
    return _FLOAT_BYTES * floats


def _activations(config: ModelConfig) -> int:
    """Floats for one token in a layer, whose buffers every layer uses again."""
    inner = max(config.intermediate, config.experts.chosen * config.experts.intermediate if config.experts else 0)
    return 4 * config.hidden + 2 * (config.heads + config.kv_heads) * config.head_dim + 2 * inner


def _logits(config: ModelConfig) -> int:
    """A rank has its own, and all ranks' twice: as gathered, and in order."""
    return config.logits * (1 if config.ranks == 1 else 1 + 2 * config.ranks)

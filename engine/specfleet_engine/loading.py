"""Builds an engine from its settings. Every check that needs no weights comes before they are read."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from specfleet_api.generation import ModelInfo
from specfleet_api.quantity import format_bytes
from specfleet_api.settings import DraftQuantization, Dtype, EngineSettings, StartupError
from specfleet_engine.engine import Engine
from specfleet_engine.kernels.choice import choose_device, choose_kernels
from specfleet_engine.kv.budget import plan_budget
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.models.checkpoint import Weights, fetch
from specfleet_engine.models.config import ModelConfig, read_config
from specfleet_engine.models.llama import Llama
from specfleet_engine.runner import Runner
from specfleet_engine.speculation.draft_model import DraftModel
from specfleet_engine.speculation.speculator import Speculator
from specfleet_engine.stats import Stats
from specfleet_engine.target import Target
from specfleet_engine.text import Codec

log = logging.getLogger(__name__)


@dataclass
class _Source:
    folder: Path
    config: ModelConfig
    codec: Codec
    int8: bool = False


def load_engine(settings: EngineSettings) -> Engine:
    device = choose_device(settings)
    target = _open(settings.model, settings.revision)
    draft = _open(settings.draft, settings.draft_revision) if settings.draft else None
    sources = [target, draft] if draft else [target]
    kernels = choose_kernels(settings, device, [source.config for source in sources])
    if draft:
        _check_same_tokens(target.codec, draft.codec)
        wish = settings.draft_quantization
        draft.int8 = kernels.fast_int8 if wish == DraftQuantization.AUTO else wish == DraftQuantization.INT8
    dtype = target.config.dtype if settings.dtype == Dtype.AUTO else getattr(torch, settings.dtype)
    max_len = settings.max_model_len or target.config.max_positions
    if max_len > target.config.max_positions:
        raise StartupError(f"the maximum model length is {max_len}, but the model has {target.config.max_positions}")
    weight_bytes = sum(source.config.weight_bytes(dtype, source.int8) for source in sources)
    budget = plan_budget(settings, device, weight_bytes, [s.config.token_bytes(dtype) for s in sources], max_len)

    def start(source: _Source, weights: Weights) -> Runner:
        config = source.config
        page_tokens = budget.page_tokens(config.token_bytes(dtype))
        cache = config.cache(memory, dtype, page_tokens, min(max_len, config.max_positions))
        model = Llama(config, weights, kernels, source.int8)
        return Runner(model, kernels, cache, settings.max_tokens, target.codec.size)

    weights = [Weights(source.folder, dtype) for source in sources]
    try:
        memory = kernels.allocate(budget.pages * budget.page_bytes).view(budget.pages, budget.page_bytes)
        runners = list(map(start, sources, weights))
    except (torch.OutOfMemoryError, MemoryError, OSError) as error:
        raise StartupError(f"cannot load the models: {' '.join(str(error).split())}") from error
    pool, stats = PagePool(budget.pages), Stats(budget.pages, runners[0].page_tokens)
    log.info(
        "Loaded %s of weights on the %s back end. The KV pool of %s holds %d tokens.",
        *(format_bytes(weight_bytes), kernels.name, format_bytes(memory.nbytes), budget.pages * stats.kv_page_tokens),
    )
    info = ModelInfo(settings.model, max_len, weights[0].fingerprint(target.config))
    ends = frozenset(token for token in (*target.config.end_tokens, target.codec.end_token) if token is not None)
    speculator = Speculator(runners[0].costs, DraftModel(runners[1], pool, stats) if draft else None)
    return Engine(settings, info, target.codec, ends, pool, Target(runners[0]), speculator, stats)


def _open(model: str, revision: str | None) -> _Source:
    folder = fetch(model, revision)
    source = _Source(folder, read_config(folder), Codec(folder))
    if source.codec.size > source.config.vocabulary:
        raise StartupError(f"{model} has {source.codec.size} tokens but only {source.config.vocabulary} embeddings")
    return source


def _check_same_tokens(target: Codec, draft: Codec) -> None:
    for index in range(max(target.size, draft.size)):
        ours, theirs = target.vocabulary.get(index), draft.vocabulary.get(index)
        if ours != theirs:
            raise StartupError(
                f"the draft needs the target's tokenizer, but token {index} is {ours!r} in the target"
                f" and {theirs!r} in the draft"
            )

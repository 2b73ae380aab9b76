"""Opens a draft and fits it to its target, both at start and for a swap while serving."""

from contextlib import suppress
from dataclasses import replace

import torch

from specfleet_api.settings import DraftQuantization, EngineSettings
from specfleet_engine.checkpoint.hub import fetch, fetch_config_files
from specfleet_engine.kernels.interface import Kernels
from specfleet_engine.loader.head_source import HeadSource, open_head
from specfleet_engine.loader.source import ModelSource, check_quantisable, check_same_tokens, open_source
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.hf_config import HeadFound, read_config
from specfleet_engine.models.registry import check_dtype
from specfleet_engine.tokenizer.tokenizer import Tokenizer


def check_draft(settings: EngineSettings) -> None:
    """Refuses a draft whose config cannot work, so that the target's weights are not downloaded in vain."""
    if settings.draft:
        with suppress(HeadFound):
            read_config(fetch_config_files(settings.draft, settings.draft_revision))


def check_draft_suits(settings: EngineSettings, target: ModelConfig, dtype: torch.dtype) -> None:
    """Refuses a draft or a trained head that does not suit the target or the settings, from the two configs alone."""
    if not settings.draft:
        return
    try:
        draft = read_config(fetch_config_files(settings.draft, settings.draft_revision))
    except HeadFound as found:
        open_head(found.folder, found.kind, target, settings)
    else:
        check_draft_model(draft, dtype, settings.draft_quantization)


def check_draft_model(draft: ModelConfig, dtype: torch.dtype, quantization: DraftQuantization) -> None:
    """Refuses a draft model that cannot run in its target's dtype, or be quantised in this way."""
    check_dtype(draft, dtype)
    check_quantisable(draft, quantization)


def open_draft(
    settings: EngineSettings, target: ModelSource, return_attention_scores: bool, *, is_leader: bool
) -> tuple[ModelSource | None, HeadSource | None]:
    """Opens what the settings name as the draft. Returns a draft model, a trained head, or neither."""
    if not settings.draft:
        return None, None
    try:
        return open_source(settings.draft, settings.draft_revision), None
    except HeadFound as found:
        folder = found.folder
        kind = found.kind
    if is_leader:
        folder = fetch(settings.draft, settings.draft_revision)
    head = open_head(folder, kind, target.full_config, settings, return_attention_scores)
    return None, replace(head, is_local=is_leader)


def shard_draft(draft: ModelSource, ranks: int) -> None:
    """Spreads the draft over the target's ranks if its heads divide. Otherwise the leader runs it alone."""
    if ranks in draft.full_config.splits:
        draft.ranks = ranks


def fit_draft(
    draft: ModelSource,
    target_tokenizer: Tokenizer,
    kernels: Kernels,
    *,
    quantization: DraftQuantization,
    max_len: int,
    evicting: bool,
) -> None:
    """Checks that the draft has the target's tokens, and sets its length and its quantisation.

    Under KV eviction, a draft with a sliding window stops drafting where the window would begin to slide.
    """
    check_same_tokens(target_tokenizer, draft.tokenizer)
    draft.tokenizer = target_tokenizer  # The source is remembered, and its own copy would take memory.
    draft.full_config = draft.full_config.extended_to(max_len)
    if evicting:
        draft.full_config = draft.full_config.within_window()
    draft.quantise(quantization, kernels.fast_int8)

"""Measures at start how much a quantised KV cache changes the target's predictions, and warns if that is harmful."""

import logging

import torch

from specfleet_api.settings import EngineSettings, KvDtype
from specfleet_engine.kernels.forward_batch import GREEDY, ForwardBatch, SequenceSlice
from specfleet_engine.kernels.interface import BLOCK_TOKENS, Kernels
from specfleet_engine.loader.opened_models import OpenedModels
from specfleet_engine.models.kv_sizes import kv_cache, kv_token_bytes
from specfleet_engine.models.llama import Llama

log = logging.getLogger(__name__)

HARMFUL_NATS = 0.1
"""The divergence above which it warns. It means about a tenth more perplexity."""
MOST_TOKENS = 96
"""How much of the text is run."""
_NAMED_LAYERS = 3
"""How many layers a warning names as suspects."""
TEXT = (
    "The harbour town of Ellwick was founded in 1742, when three families of fishermen moved there from the north. For"
    " its first hundred years it had one church, one school and no road. The railway reached Ellwick in 1861, and the"
    " number of boats in the harbour doubled within ten years. Today few of the three families still fish, but the"
    " church and the school stand where they did in 1742, and the railway brings visitors from the north each summer."
)
"""Model-written. Its repeats can be predicted only from the cache."""


def check_kv_formats(settings: EngineSettings, opened: OpenedModels, target: Llama) -> None:
    """Measures and logs the divergence of each quantised format in use: the host tier's and the pool's."""
    formats = [(settings.host_offload_dtype, frozenset[int]()), (settings.kv_dtype, opened.target.full_layers)]
    for kv_dtype, full_layers in dict.fromkeys(formats):  # Unlike a set, this has the same order on every rank.
        if kv_dtype == KvDtype.AUTO:
            continue
        tokens = opened.target.tokenizer.encode(TEXT)[: min(MOST_TOKENS, opened.max_len, opened.max_tokens)]
        nats = divergence(target, opened.kernels, opened.dtype, tokens, kv_dtype=kv_dtype, full_layers=full_layers)
        report(nats, kv_dtype, len(tokens), key_biases(target, full_layers))


def divergence(
    model: Llama,
    kernels: Kernels,
    dtype: torch.dtype,
    tokens: list[int],
    kv_dtype: KvDtype,
    full_layers: frozenset[int],
) -> float:
    """Returns KL(full precision || quantised) of the next token's distribution, in nats, averaged over the tokens."""
    config = model.config
    count = len(tokens)
    pages = -(-count // BLOCK_TOKENS)
    seq_slice = SequenceSlice(list(range(pages)), 0, tokens, list(range(count)), count, [], [GREEDY] * count)
    logprobs = []
    for cache_dtype, layers in ((KvDtype.AUTO, frozenset[int]()), (kv_dtype, full_layers)):
        page_bytes = BLOCK_TOKENS * kv_token_bytes(config, dtype, cache_dtype, layers)
        memory = kernels.allocate(pages * page_bytes).view(pages, page_bytes)
        cache = kv_cache(config, memory, dtype, BLOCK_TOKENS, count, kv_dtype=cache_dtype, full_layers=layers)
        program = kernels.compile(model, cache, count)
        logprobs.append(program(ForwardBatch.of([seq_slice]))[:, : config.vocabulary].float().log_softmax(dim=1))
    exact, quantised = logprobs  # [tokens, vocabulary]
    return float((exact.exp() * (exact - quantised)).sum(dim=1).mean())


def key_biases(model: Llama, full_layers: frozenset[int]) -> dict[int, float]:
    """Returns the largest bias on this rank's keys, for each quantised layer that has biases.

    A large bias sets the scale of its whole quantisation group, and so costs the other values their precision.
    """
    config = model.config
    keys = slice(config.heads * config.head_dim, (config.heads + config.kv_heads) * config.head_dim)
    return {
        index: float(layer.qkv_bias[keys].abs().max())
        for index, layer in enumerate(model.layers)
        if layer.qkv_bias is not None and index not in full_layers
    }


def report(nats: float, kind: KvDtype, tokens: int, biases: dict[int, float] | None = None) -> None:
    """Logs the divergence. If it is harmful, that is a warning which names the layers with the largest biases."""
    finding = f"A KV cache in {kind} moves the target's predictions by {nats:.3f} nats a token, over {tokens} tokens."
    if nats <= HARMFUL_NATS:
        log.info(finding)
        return
    largest = sorted((biases or {}).items(), key=lambda entry: -entry[1])[:_NAMED_LAYERS]
    suspects = ", ".join(f"{size:.3g} in layer {layer}" for layer, size in largest)
    log.warning(
        "%s That harms this model. Take a wider format, or keep some of the pool's layers in full precision;"
        " specfleet bench quality compares them.%s",
        finding,
        f" The largest biases on keys are {suspects}." if suspects else "",
    )

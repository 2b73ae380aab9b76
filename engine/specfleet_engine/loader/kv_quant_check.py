"""A short check at start of what a quantised cache does to the loaded model."""

import logging

import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.forward_batch import GREEDY, SequenceSlice
from specfleet_engine.kernels.interface import BLOCK_TOKENS, Kernels
from specfleet_engine.models.llama import Llama

log = logging.getLogger(__name__)

HARMFUL_NATS = 0.1
"""About a tenth more perplexity."""
MOST_TOKENS = 96
_NAMED_LAYERS = 3
TEXT = (
    "The harbour town of Ellwick was founded in 1742, when three families of fishermen moved there from the north. For"
    " its first hundred years it had one church, one school and no road. The railway reached Ellwick in 1861, and the"
    " number of boats in the harbour doubled within ten years. Today few of the three families still fish, but the"
    " church and the school stand where they did in 1742, and the railway brings visitors from the north each summer."
)
"""Model-written. Its repeats can be predicted only from the cache."""


def divergence(
    model: Llama, kernels: Kernels, dtype: torch.dtype, tokens: list[int], kind: KvDtype, full_layers: frozenset[int]
) -> float:
    """The mean Kullback-Leibler divergence of the next token, from what full precision gives."""
    config, count, logs = model.config, len(tokens), []
    pages = -(-count // BLOCK_TOKENS)
    seq_slice = SequenceSlice(list(range(pages)), 0, tokens, list(range(count)), count, [], [GREEDY] * count)
    for each, layers in ((KvDtype.AUTO, frozenset[int]()), (kind, full_layers)):
        memory = kernels.allocate(pages * BLOCK_TOKENS * config.token_bytes(dtype, each, layers)).view(pages, -1)
        program = kernels.compile(model, config.cache(memory, dtype, BLOCK_TOKENS, count, each, layers), count)
        logs.append(program([seq_slice])[:, : config.vocabulary].float().log_softmax(dim=1))
    return float((logs[0].exp() * (logs[0] - logs[1])).sum(dim=1).mean())


def key_biases(model: Llama, full_layers: frozenset[int]) -> dict[int, float]:
    """For each quantised layer that has biases, the largest on this rank's keys. It sets the scale of its group."""
    config = model.config
    keys = slice(config.heads * config.head_dim, (config.heads + config.kv_heads) * config.head_dim)
    return {
        index: float(layer.qkv_bias[keys].abs().max())
        for index, layer in enumerate(model.layers)
        if layer.qkv_bias is not None and index not in full_layers
    }


def report(nats: float, kind: KvDtype, tokens: int, biases: dict[int, float] | None = None) -> None:
    finding = f"A KV cache in {kind} moves the target's predictions by {nats:.3f} nats a token, over {tokens} tokens."
    if nats <= HARMFUL_NATS:
        log.info(finding)
    else:
        largest = sorted((biases or {}).items(), key=lambda entry: -entry[1])[:_NAMED_LAYERS]
        suspects = ", ".join(f"{size:.3g} in layer {layer}" for layer, size in largest)
        log.warning(
            "%s That harms this model. Take a wider format, or keep some of the pool's layers in full precision;"
            " specfleet bench quality compares them.%s",
            finding,
            suspects and f" The largest biases on keys are {suspects}.",
        )

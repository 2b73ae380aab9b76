"""Medusa: independent heads on the state from which a token was drawn. Head `i` guesses `i + 1` tokens past it."""

import functools

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.head_weights import HeadWeights
from specfleet_engine.kernels.interface import Kernels, Matrix, Ops, Rows
from specfleet_engine.models.head import Head, Vocabulary
from specfleet_engine.models.head_config import MedusaConfig
from specfleet_engine.models.layers import Reader
from specfleet_engine.models.llama import Llama

_LAYOUTS = [
    (prefix + block, prefix + output, prefix + "lm_head.weight")
    for prefix in ("", "medusa_head.", "medusa_heads.")
    for block, output in (("{0}.{1}.linear", "{0}.{1}.weight"), ("blocks.{0}.layers.{1}", "lm_heads.{0}.weight"))
]
"""The names of a block, of a head's own matrix for logits and of a shared one: the authors', and vLLM's."""


class MedusaTap:
    """Runs inside the target's pass, and leaves a state for each of its scored tokens."""

    def __init__(self, hidden: int, dtype: torch.dtype, device: torch.device, rows: int) -> None:
        self.states = torch.zeros(rows, hidden, dtype=dtype, device=device)

    def layer_input(self, ops: Ops[Rows], index: int, x: Rows) -> None:
        pass

    def output(self, ops: Ops[Rows], x: Rows) -> None:
        ops.save(x, self.states)


class MedusaHead(Head):
    blocks: list[tuple[Matrix, torch.Tensor]]
    output: Matrix

    def __call__(self, ops: Ops[Rows]) -> Rows:
        """Every token of its passes is scored."""
        x = ops.load(self.inputs)
        for matrix, bias in self.blocks:
            x = ops.add_activated(ops.linear(x, matrix), bias, add_to=x)
        return ops.linear(x, self.output)


def find_names(config: MedusaConfig, weights: HeadWeights) -> list[tuple[list[str], str | None]]:
    """For each head, its blocks, and its matrix for logits unless it uses the target's."""
    layout = next((each for each in _LAYOUTS if f"{each[0].format(0, 0)}.weight" in weights), None)
    if layout is None:
        raise StartupError("the Medusa head's weights have neither 0.0.linear.weight nor blocks.0.layers.0.weight")
    block, own, shared = layout
    if f"{block.format(0, config.blocks)}.weight" in weights:
        raise StartupError(f"the Medusa head's weights have more blocks than the {config.blocks} of its config.json")
    outputs: list[str | None] = [own.format(head, config.blocks) for head in range(config.heads)]
    if not any(name and name in weights for name in outputs[1:]):
        outputs = [next((name for name in (outputs[0], shared) if name and name in weights), None)] * config.heads
    return [([block.format(head, index) for index in range(config.blocks)], name) for head, name in enumerate(outputs)]


def read_heads(
    config: MedusaConfig, weights: HeadWeights, kernels: Kernels, int8: bool, target: Llama, tokens: int, rows: int
) -> list[MedusaHead]:
    """They draft the ids below `tokens`, in passes of up to `rows`."""
    own, hidden, vocabulary, ids = config.layer, config.layer.hidden, None, None
    whole, names = target.config.vocabulary, find_names(config, weights)
    biased = f"{names[0][0][0]}.bias" in weights
    if own.vocabulary < whole:
        ids = weights.read_ids("token_map", own.vocabulary, whole)
        vocabulary = Vocabulary(ids, tokens, rows, kernels.device)

    @functools.cache
    def output(name: str | None) -> Matrix:
        if name is None and ids is None:
            return target.head
        name = name or "lm_head.weight"
        if ids is not None and weights.rows(name) == whole:
            return kernels.pack(weights.read(name, whole, hidden)[ids], int8=int8)
        return kernels.pack(weights.read(name, own.vocabulary, hidden), int8=int8)

    def bias(name: str) -> torch.Tensor:
        return (weights.read(name, hidden) if biased else torch.zeros(hidden)).to(kernels.device).float()

    reader, heads = Reader(own, own, weights, kernels, int8, None), []
    inputs = torch.zeros(rows, hidden, dtype=weights.dtype, device=kernels.device)
    for blocks, last in names:
        heads.append(head := MedusaHead(own, config.matrix_bytes(weights.dtype, int8), inputs, vocabulary))
        head.blocks = [(reader.pack(reader.part(name, hidden, hidden)), bias(f"{name}.bias")) for name in blocks]
        head.output = output(last)
    return heads

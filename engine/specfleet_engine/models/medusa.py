"""Medusa: independent heads on the hidden state that a token was sampled from.

Head `i` predicts the token `i + 1` positions after that token.
"""

import functools
from typing import NamedTuple

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.head_weights import HeadWeights
from specfleet_engine.kernels.interface import Kernels, Matrix, Ops, Rows
from specfleet_engine.models.head import LM_HEAD, Head, HeadTarget, VocabularyMap
from specfleet_engine.models.head_config import MedusaConfig
from specfleet_engine.models.layers import LayerLoader


class _Layout(NamedTuple):
    """How a checkpoint names its tensors. In the templates, {0} is the head's index and {1} the block's."""

    block: str
    own_lm_head: str
    shared_lm_head: str


_LAYOUTS = [
    _Layout(prefix + block, prefix + own_lm_head, prefix + "lm_head.weight")
    for prefix in ("", "medusa_head.", "medusa_heads.")
    for block, own_lm_head in (
        ("{0}.{1}.linear", "{0}.{1}.weight"),  # Medusa's authors
        ("blocks.{0}.layers.{1}", "lm_heads.{0}.weight"),  # vLLM
    )
]


class HeadNames(NamedTuple):
    """The names of one head's weights in the checkpoint."""

    blocks: list[str]
    lm_head: str | None
    """None if it uses the target's."""


class MedusaTap:
    """Runs inside the target's pass, and saves the final hidden state of each token that gets logits."""

    def __init__(self, hidden: int, dtype: torch.dtype, device: torch.device, max_rows: int) -> None:
        self.states = torch.zeros(max_rows, hidden, dtype=dtype, device=device)

    def layer_input(self, ops: Ops[Rows], index: int, x: Rows) -> None:
        pass

    def output(self, ops: Ops[Rows], x: Rows) -> None:
        ops.save(x, self.states)


class MedusaHead(Head):
    """One Medusa head: residual blocks, and then an LM head. Every token of its passes gets logits."""

    blocks: list[tuple[Matrix, torch.Tensor]]
    """The matrix and the bias of each block."""
    output: Matrix

    def __call__(self, ops: Ops[Rows]) -> Rows:
        x = ops.load(self.inputs)  # [tokens, hidden]
        for matrix, bias in self.blocks:
            x = ops.add_activated(ops.linear(x, matrix), bias, add_to=x)
        return ops.linear(x, self.output)  # [tokens, the head's vocabulary]


def find_names(config: MedusaConfig, weights: HeadWeights) -> list[HeadNames]:
    """Recognises the checkpoint's layout, and returns the names of each head's weights."""
    layout = next((each for each in _LAYOUTS if f"{each.block.format(0, 0)}.weight" in weights), None)
    if layout is None:
        raise StartupError("the Medusa head's weights have neither 0.0.linear.weight nor blocks.0.layers.0.weight")
    if f"{layout.block.format(0, config.blocks)}.weight" in weights:
        raise StartupError(f"the Medusa head's weights have more blocks than the {config.blocks} of its config.json")
    own_lm_heads = [layout.own_lm_head.format(head, config.blocks) for head in range(config.heads)]
    each_has_its_own = any(name in weights for name in own_lm_heads[1:])
    shared = next((name for name in (own_lm_heads[0], layout.shared_lm_head) if name in weights), None)
    return [
        HeadNames(
            blocks=[layout.block.format(head, block) for block in range(config.blocks)],
            lm_head=own_lm_heads[head] if each_has_its_own else shared,
        )
        for head in range(config.heads)
    ]


def load_heads(
    config: MedusaConfig,
    weights: HeadWeights,
    kernels: Kernels,
    *,
    int8: bool,
    target: HeadTarget,
    max_rows: int,
) -> list[MedusaHead]:
    """Loads every head, for passes of up to `max_rows` tokens."""
    layer = config.layer
    hidden = layer.hidden
    target_vocabulary = len(target.table)
    names = find_names(config, weights)
    has_biases = f"{names[0].blocks[0]}.bias" in weights
    target_ids = None
    vocabulary = None
    if layer.vocabulary < target_vocabulary:
        target_ids = weights.read_ids("token_map", layer.vocabulary, target_vocabulary)
        vocabulary = VocabularyMap(target_ids, target.vocab_size, max_rows, kernels.device)

    @functools.cache  # Heads that name the same matrix share it in memory.
    def load_lm_head(name: str | None) -> Matrix:
        if name is None and target_ids is None:
            return target.lm_head()
        name = name or LM_HEAD
        if target_ids is not None and weights.rows(name) == target_vocabulary:
            return kernels.pack(weights.read(name, target_vocabulary, hidden)[target_ids], int8=int8)
        return kernels.pack(weights.read(name, layer.vocabulary, hidden), int8=int8)

    def load_block(name: str) -> tuple[Matrix, torch.Tensor]:
        matrix = loader.pack(loader.matrix(name, hidden, hidden))
        bias = weights.read(f"{name}.bias", hidden) if has_biases else torch.zeros(hidden)
        return matrix, bias.to(kernels.device).float()

    loader = LayerLoader(layer, weights, kernels, int8=int8)
    inputs = torch.zeros(max_rows, hidden, dtype=weights.dtype, device=kernels.device)
    heads = []
    for head_names in names:
        head = MedusaHead(layer, config.matrix_bytes(weights.dtype, int8), inputs, vocabulary)
        head.blocks = [load_block(name) for name in head_names.blocks]
        head.output = load_lm_head(head_names.lm_head)
        heads.append(head)
    return heads

"""EAGLE-3: one decoder layer that takes a token together with a hidden state from the position before it.

For a known token, that state is a product of three of the target's. For a drafted one it is the layer's own output.
"""

from dataclasses import replace

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.head_weights import HeadWeights
from specfleet_engine.kernels.interface import Kernels, Ops, Rows
from specfleet_engine.kernels.quantised import stacked
from specfleet_engine.models.head import Head, Vocabulary
from specfleet_engine.models.head_config import EagleConfig
from specfleet_engine.models.layers import Reader
from specfleet_engine.models.llama import Llama

_EMBEDDINGS = "embed_tokens.weight"


def has_table(config: EagleConfig, weights: HeadWeights) -> bool:
    """Otherwise it shares the target's embeddings."""
    return _EMBEDDINGS in weights or config.layer.hidden != config.target_hidden


class EagleTap:
    """Runs inside the target's pass, and leaves a state for each of its tokens."""

    def __init__(self, config: EagleConfig, weights: HeadWeights, kernels: Kernels, rows: int) -> None:
        width, hidden = len(config.taps) * config.target_hidden, config.layer.hidden
        self._inputs = torch.zeros(rows, width, dtype=weights.dtype, device=kernels.device)
        self._parts = dict(zip(config.taps, self._inputs.split(config.target_hidden, dim=1), strict=True))
        # Never in int8: its inputs have no norm, and a few of them are huge.
        self._fuse = kernels.pack(weights.read("fc.weight", hidden, width), int8=False)
        self.states = self._inputs.new_zeros(rows, hidden)

    def layer_input(self, ops: Ops[Rows], index: int, x: Rows) -> None:
        if index in self._parts:
            ops.save(x, self._parts[index])
        if index == max(self._parts):
            ops.save(ops.linear(ops.load(self._inputs), self._fuse), self.states)

    def output(self, ops: Ops[Rows], x: Rows) -> None:
        pass


class Eagle(Head):
    def __init__(
        self,
        config: EagleConfig,
        weights: HeadWeights,
        kernels: Kernels,
        int8: bool,
        target: Llama,
        tokens: int,
        rows: int,
    ) -> None:
        """It drafts the ids below `tokens`, in passes of up to `rows`."""
        own, hidden, vocabulary = config.layer, config.layer.hidden, None
        if own.vocabulary < config.tokens:
            ids = weights.read_ids("d2t", own.vocabulary, config.tokens, offsets=True)
            vocabulary = Vocabulary(ids, tokens, rows, kernels.device)
        self._joined = torch.zeros(rows, 2 * hidden, dtype=weights.dtype, device=kernels.device)
        self.outputs = self._joined.new_zeros(rows, hidden)
        """Of the last pass's scored tokens."""
        super().__init__(own, config.matrix_bytes(weights.dtype, int8), torch.zeros_like(self.outputs), vocabulary)
        self._normed_residual, self._table = config.normed_residual, target.table
        if has_table(config, weights):
            self._table = weights.read(_EMBEDDINGS, config.tokens, hidden).to(kernels.device)
        name = "layers.0" if "layers.0.hidden_norm.weight" in weights else "midlayer"
        for extra in (f"{name}.self_attn.q_norm.weight", f"{name}.self_attn.q_proj.bias", "fc.bias"):
            if extra in weights:
                raise StartupError(f"an EAGLE-3 head with {extra} is not supported")
        doubled = replace(own, hidden=2 * hidden)
        reader, wide = (Reader(each, each, weights, kernels, int8, None) for each in (own, doubled))
        sizes = {"q": own.heads * own.head_dim} | dict.fromkeys("kv", own.kv_heads * own.head_dim)
        self._qkv = wide.pack(stacked([wide.part(f"{name}.self_attn.{x}_proj", n, n) for x, n in sizes.items()]))
        self._output = reader.pack(reader.part(f"{name}.self_attn.o_proj", sizes["q"], sizes["q"], axis=1))
        self._gate_up, self._down = reader.mlp(f"{name}.mlp")
        self._token_norm, self._state_norm, self._mlp_norm = (
            reader.norm(f"{name}.{part}", hidden)
            for part in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        self._final_norm = reader.norm("norm", hidden)
        self._head = kernels.pack(weights.read("lm_head.weight", own.vocabulary, hidden), int8=int8)

    def __call__(self, ops: Ops[Rows]) -> Rows:
        epsilon, (left, right) = self.config.epsilon, self._joined.chunk(2, dim=1)
        ops.save(ops.norm(ops.embed(self._table), self._token_norm, epsilon), left)
        x = ops.load(self.inputs)  # [tokens, hidden]
        ops.save(normed := ops.norm(x, self._state_norm, epsilon), right)
        mixed = ops.select_logit_rows(ops.attend(ops.linear(ops.load(self._joined), self._qkv), 0))
        x = ops.linear(mixed, self._output, add_to=ops.select_logit_rows(normed if self._normed_residual else x))
        x = ops.linear(ops.swiglu(ops.norm(x, self._mlp_norm, epsilon), self._gate_up), self._down, add_to=x)
        normed = ops.norm(x, self._final_norm, epsilon)
        ops.save(x, self.outputs)
        return ops.linear(normed, self._head)  # [scored, the head's vocabulary]

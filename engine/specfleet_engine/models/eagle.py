"""EAGLE-3: one decoder layer that takes a token together with a hidden state from the position before it.

For a known token, that state is a projection of three of the target's hidden states. For a drafted token, it is the
layer's own output.
"""

from dataclasses import replace

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.head_weights import HeadWeights
from specfleet_engine.kernels.interface import Kernels, Ops, Rows
from specfleet_engine.models.head import Head, VocabularyMap
from specfleet_engine.models.head_config import EagleConfig
from specfleet_engine.models.layers import LayerLoader
from specfleet_engine.models.llama import Llama

_EMBEDDINGS = "embed_tokens.weight"


def has_own_embeddings(config: EagleConfig, weights: HeadWeights) -> bool:
    """Returns False if the head shares the target's embedding table."""
    return _EMBEDDINGS in weights or config.layer.hidden != config.target_hidden


class EagleTap:
    """Runs inside the target's pass, and fuses the inputs of the tapped layers into one state for each token."""

    def __init__(self, config: EagleConfig, weights: HeadWeights, kernels: Kernels, max_rows: int) -> None:
        width = len(config.taps) * config.target_hidden
        hidden = config.layer.hidden
        self._inputs = torch.zeros(max_rows, width, dtype=weights.dtype, device=kernels.device)
        self._inputs_by_layer = dict(zip(config.taps, self._inputs.split(config.target_hidden, dim=1), strict=True))
        # This matrix is never int8, because its inputs are not normalised and a few of them are huge.
        self._fuse = kernels.pack(weights.read("fc.weight", hidden, width), int8=False)
        self.states = self._inputs.new_zeros(max_rows, hidden)

    def layer_input(self, ops: Ops[Rows], index: int, x: Rows) -> None:
        if index in self._inputs_by_layer:
            ops.save(x, self._inputs_by_layer[index])
        if index == max(self._inputs_by_layer):
            ops.save(ops.linear(ops.load(self._inputs), self._fuse), self.states)

    def output(self, ops: Ops[Rows], x: Rows) -> None:
        pass


class Eagle(Head):
    """An EAGLE-3 head. It drafts token ids below `vocab_size`, in passes of up to `max_rows` tokens."""

    def __init__(
        self,
        config: EagleConfig,
        weights: HeadWeights,
        kernels: Kernels,
        *,
        int8: bool,
        target: Llama,
        vocab_size: int,
        max_rows: int,
    ) -> None:
        layer = config.layer
        hidden = layer.hidden
        vocabulary = None
        if layer.vocabulary < config.tokens:
            target_ids = weights.read_ids("d2t", layer.vocabulary, config.tokens, offsets=True)
            vocabulary = VocabularyMap(target_ids, vocab_size, max_rows, kernels.device)
        self._joined = torch.zeros(max_rows, 2 * hidden, dtype=weights.dtype, device=kernels.device)
        """The attention's input: each token's embedding, and then its hidden state."""
        self.outputs = self._joined.new_zeros(max_rows, hidden)
        """The hidden states of the tokens that got logits in the last pass."""
        super().__init__(layer, config.matrix_bytes(weights.dtype, int8), torch.zeros_like(self.outputs), vocabulary)
        self._normed_residual = config.normed_residual
        self._table = target.table
        if has_own_embeddings(config, weights):
            self._table = weights.read(_EMBEDDINGS, config.tokens, hidden).to(kernels.device)

        name = "layers.0" if "layers.0.hidden_norm.weight" in weights else "midlayer"
        for unsupported in (f"{name}.self_attn.q_norm.weight", f"{name}.self_attn.q_proj.bias", "fc.bias"):
            if unsupported in weights:
                raise StartupError(f"an EAGLE-3 head with {unsupported} is not supported")
        loader = LayerLoader(layer, weights, kernels, int8=int8)
        joined_loader = LayerLoader(replace(layer, hidden=2 * hidden), weights, kernels, int8=int8)
        self._qkv = joined_loader.qkv(f"{name}.self_attn")
        self._output = loader.attention_output(f"{name}.self_attn")
        self._gate_up, self._down = loader.dense_mlp(f"{name}.mlp")
        self._token_norm = loader.norm(f"{name}.input_layernorm", hidden)
        self._state_norm = loader.norm(f"{name}.hidden_norm", hidden)
        self._mlp_norm = loader.norm(f"{name}.post_attention_layernorm", hidden)
        self._final_norm = loader.norm("norm", hidden)
        self._lm_head = kernels.pack(weights.read("lm_head.weight", layer.vocabulary, hidden), int8=int8)

    def __call__(self, ops: Ops[Rows]) -> Rows:
        epsilon = self.config.epsilon
        token_half, state_half = self._joined.chunk(2, dim=1)
        ops.save(ops.norm(ops.embed(self._table), self._token_norm, epsilon), token_half)
        x = ops.load(self.inputs)  # [tokens, hidden]
        normed = ops.norm(x, self._state_norm, epsilon)
        ops.save(normed, state_half)
        attended = ops.select_logit_rows(ops.attend(ops.linear(ops.load(self._joined), self._qkv), 0))
        residual = ops.select_logit_rows(normed if self._normed_residual else x)
        x = ops.linear(attended, self._output, add_to=residual)  # [logit_rows, hidden]
        x = ops.linear(ops.swiglu(ops.norm(x, self._mlp_norm, epsilon), self._gate_up), self._down, add_to=x)
        normed = ops.norm(x, self._final_norm, epsilon)
        ops.save(x, self.outputs)
        return ops.linear(normed, self._lm_head)  # [logit_rows, the head's vocabulary]

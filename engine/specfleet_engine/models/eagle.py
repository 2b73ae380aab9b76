"""EAGLE-3: decoder layers, usually one, that take a token together with a hidden state from the position before it.

For a known token, that state is a projection of several of the target's hidden states. For a drafted token, it is the
head's own output. EAGLE 3.1 normalises both.
"""

import torch

from specfleet_engine.checkpoint.head_weights import HeadWeights
from specfleet_engine.kernels.interface import Kernels, Ops, Rows
from specfleet_engine.models.head import Head, HeadTarget, load_lm_head, load_table, load_vocabulary
from specfleet_engine.models.head_config import EagleConfig
from specfleet_engine.models.head_layers import HeadLayer
from specfleet_engine.models.layers import LayerLoader


class Eagle(Head):
    """An EAGLE-3 head, for passes of up to `max_rows` tokens."""

    def __init__(
        self,
        config: EagleConfig,
        weights: HeadWeights,
        kernels: Kernels,
        *,
        int8: bool,
        target: HeadTarget,
        max_rows: int,
    ) -> None:
        layer = config.layer
        hidden = layer.hidden
        self._joined = torch.zeros(max_rows, 2 * hidden, dtype=weights.dtype, device=kernels.device)
        """The first attention's input: each token's embedding, and then its hidden state."""
        self.outputs = self._joined.new_zeros(max_rows, hidden)
        """The hidden states of the tokens that got logits in the last pass."""
        vocabulary = load_vocabulary(config, weights, target, max_rows)
        super().__init__(layer, config.matrix_bytes(weights.dtype, int8), torch.zeros_like(self.outputs), vocabulary)
        self._normed_residual = config.normed_residual
        self._normed_output = config.normed_output
        self._table = load_table(config, weights, target)

        first = "layers.0" if "layers.0.hidden_norm.weight" in weights else "midlayer"
        self._first_layer = HeadLayer(layer, weights, kernels, int8=int8, module=first, index=0, qkv_inputs=2 * hidden)
        self._later_layers = [
            HeadLayer(layer, weights, kernels, int8=int8, module=f"layers.{index}", index=index)
            for index in range(1, layer.layers)
        ]
        loader = LayerLoader(layer, weights, kernels, int8=int8)
        self._state_norm = loader.norm(f"{first}.hidden_norm", hidden)
        self._final_norm = loader.norm("norm", hidden)
        self._lm_head = load_lm_head(config, weights, kernels, int8=int8, target=target)

    def __call__(self, ops: Ops[Rows]) -> Rows:
        epsilon = self.config.epsilon
        token_half, state_half = self._joined.chunk(2, dim=1)
        ops.save(ops.norm(ops.embed(self._table), self._first_layer.input_norm, epsilon), token_half)
        x = ops.load(self.inputs)  # [tokens, hidden]
        normed = ops.norm(x, self._state_norm, epsilon)
        ops.save(normed, state_half)
        x = self._first_layer.run_on(ops, ops.load(self._joined), residual=normed if self._normed_residual else x)
        for layer in self._later_layers:
            x = layer(ops, x)
        normed = ops.norm(x, self._final_norm, epsilon)  # [logit_rows, hidden]
        ops.save(normed if self._normed_output else x, self.outputs)
        return ops.linear(normed, self._lm_head)  # [logit_rows, the head's vocabulary]

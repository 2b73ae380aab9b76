"""DFlash: decoder layers that fill in a whole block of mask tokens in one pass.

The known tokens never run through the layers. Every layer takes their keys and values from the same input, which is a
projection of several of the target's hidden states. The block attends to those, and to itself.
"""

import torch

from specfleet_engine.checkpoint.head_weights import HeadWeights
from specfleet_engine.kernels.interface import Kernels, Ops, Rows
from specfleet_engine.models.head import Head, HeadTarget, load_lm_head, load_table, load_vocabulary
from specfleet_engine.models.head_config import DFlashConfig
from specfleet_engine.models.head_layers import HeadLayer
from specfleet_engine.models.layers import LayerLoader


class DFlash(Head):
    """A DFlash draft, for passes of up to `max_rows` tokens. Calling it runs blocks. Only `context` reads `inputs`."""

    def __init__(
        self,
        config: DFlashConfig,
        weights: HeadWeights,
        kernels: Kernels,
        *,
        int8: bool,
        target: HeadTarget,
        max_rows: int,
    ) -> None:
        layer = config.layer
        hidden = layer.hidden
        inputs = torch.zeros(max_rows, hidden, dtype=weights.dtype, device=kernels.device)
        vocabulary = load_vocabulary(config, weights, target, max_rows)
        super().__init__(layer, config.matrix_bytes(weights.dtype, int8), inputs, vocabulary)
        self.shape = config
        self._table = load_table(config, weights, target)
        self._layers = [
            HeadLayer(layer, weights, kernels, int8=int8, module=f"layers.{index}", index=index)
            for index in range(layer.layers)
        ]
        loader = LayerLoader(layer, weights, kernels, int8=int8)
        self._state_norm = loader.norm(weights.find_module("hidden_norm", "context_norm"), hidden)
        self._final_norm = loader.norm(weights.find_module("norm", "final_norm"), hidden)
        self._lm_head = load_lm_head(config, weights, kernels, int8=int8, target=target)

    def __call__(self, ops: Ops[Rows]) -> Rows:
        x = ops.embed(self._table)  # [tokens, hidden]
        for layer in self._layers:
            x = layer(ops, x)
        x = ops.norm(x, self._final_norm, self.config.epsilon)  # [logit_rows, hidden]
        return ops.linear(x, self._lm_head)  # [logit_rows, the draft's vocabulary]

    def context(self, ops: Ops[Rows]) -> Rows:
        """The pass over known tokens, which only writes their keys and values. None of them may get logits."""
        x = ops.norm(ops.load(self.inputs), self._state_norm, self.config.epsilon)  # [tokens, hidden]
        for layer in self._layers:
            layer.store_kv(ops, x)
        # A pass must end in a product over the rows that get logits. With no such rows, any matrix costs nothing.
        return ops.linear(ops.select_logit_rows(x), self._layers[0].qkv)

"""The forward pass of Llama and its relatives.

Qwen2 adds biases to QKV, Qwen3 a norm for each head, and a layer may hold experts. A sliding window is the cache's.
"""

from typing import Protocol

from specfleet_api.util.heap import trim_heap
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.interface import Kernels, Mixture, Ops, ProcessGroup, Rows
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.layers import Layer, Reader


class Tap(Protocol):
    """Shown the hidden states of a pass, on behalf of a trained head."""

    def layer_input(self, ops: Ops[Rows], index: int, x: Rows) -> None:
        """Of every token."""

    def output(self, ops: Ops[Rows], x: Rows) -> None:
        """Of the scored tokens, after the final norm."""


class Llama:
    """With `process_group`, it holds one rank's shard: some of the heads, of each MLP's width and of the logits.

    `int8` is for the matrices that `config.storage` leaves unquantised.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        int8: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self.config, self._peers = config.shard(process_group.size if process_group else 1), process_group
        self.matrix_bytes = self.config.matrix_bytes(weights.dtype, int8)
        self.weight_bytes = self.config.weight_bytes(weights.dtype, int8)
        reader, table = Reader(config, self.config, weights, kernels, int8, process_group), "model.embed_tokens"
        self.table = weights.read(f"{table}.weight", config.vocabulary, config.hidden).to(kernels.device)
        if config.tied and not process_group:
            self.head = kernels.pack(self.table, int8=int8)
        else:
            head = reader.part(table if config.tied else "lm_head", config.vocabulary, self.config.logits)
            self.head = kernels.pack(head, int8=int8)
        self.final_norm = reader.norm("model.norm", config.hidden)
        self.layers = [reader.layer(index) for index in range(config.layers)]
        trim_heap()
        self.tap: Tap | None = None

    def __call__(self, ops: Ops[Rows]) -> Rows:
        epsilon, process_group = self.config.epsilon, self._peers
        x = ops.embed(self.table)  # [tokens, hidden]
        for index, layer in enumerate(self.layers):
            qkv = ops.linear(ops.norm(x, layer.attention_norm, epsilon), layer.qkv)
            if self.tap:
                self.tap.layer_input(ops, index, x)
            if layer.head_norms is not None:
                qkv = ops.norm_heads(qkv, layer.head_norms, epsilon)
            mixed = ops.attend(qkv, index, layer.qkv_bias)
            if layer is self.layers[-1]:  # the other tokens were needed only for their keys and values
                x, mixed = ops.select_logit_rows(x), ops.select_logit_rows(mixed)
            if process_group:
                x = ops.all_reduce(ops.linear(mixed, layer.output), process_group, add_to=x)
                x = ops.all_reduce(self._mlp(ops, x, layer, None), process_group, add_to=x)
            else:
                x = ops.linear(mixed, layer.output, add_to=x)
                x = self._mlp(ops, x, layer, x)
        x = ops.norm(x, self.final_norm, epsilon)
        if self.tap:
            self.tap.output(ops, x)
        logits = ops.linear(x, self.head)
        return ops.all_gather(logits, process_group) if process_group else logits  # [scored, vocabulary]

    def _mlp(self, ops: Ops[Rows], x: Rows, layer: Layer, add_to: Rows | None) -> Rows:
        x, experts = ops.norm(x, layer.mlp_norm, self.config.epsilon), self.config.experts
        if layer.router is None or experts is None:
            return ops.linear(ops.swiglu(x, layer.gate_up), layer.down, add_to=add_to)
        mixture = Mixture(layer.gate_up, layer.down, experts.count, experts.chosen, experts.normalised)
        return ops.fused_moe(x, ops.linear(x, layer.router), mixture, add_to=add_to)

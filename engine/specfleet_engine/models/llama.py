"""The forward pass of Llama, which the related families share.

A layer may have biases on its QKV projection, a norm over each query and key head, and experts in place of its MLP.
A sliding window needs nothing here, because the KV cache applies it.
"""

from typing import Protocol

from specfleet_api.util.heap import trim_heap
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.interface import Kernels, Mixture, Ops, ProcessGroup, Rows
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.layers import Layer, LayerLoader


class Tap(Protocol):
    """A hook in the target's forward pass that saves hidden states for a trained head."""

    def layer_input(self, ops: Ops[Rows], index: int, x: Rows) -> None:
        """Receives the input of layer `index`, as [tokens, hidden]."""

    def output(self, ops: Ops[Rows], x: Rows) -> None:
        """Receives the states after the final norm of the tokens that get logits, as [logit_rows, hidden]."""


class Llama:
    """A loaded decoder-only model. Calling it runs or records one forward pass through a back end's `Ops`.

    With a `process_group`, it holds one rank's shard: some of the heads, of each MLP's width and of the logits.
    `int8` applies to the matrices that `config.storage` leaves unquantised.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        int8: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        rank = process_group.rank if process_group else 0
        ranks = process_group.size if process_group else 1
        self._process_group = process_group
        self.config = config.shard(ranks)
        self.matrix_bytes = self.config.matrix_bytes(weights.dtype, int8)
        self.weight_bytes = self.config.weight_bytes(weights.dtype, int8)
        loader = LayerLoader(config, weights, kernels, int8=int8, rank=rank, ranks=ranks)
        self.table = weights.read("model.embed_tokens.weight", config.vocabulary, config.hidden).to(kernels.device)
        """The embedding table, [vocabulary, hidden]. Every rank holds all of it."""
        if config.tied and not process_group:
            self.head = kernels.pack(self.table, int8=int8)
        else:
            head_module = "model.embed_tokens" if config.tied else "lm_head"
            self.head = kernels.pack(loader.matrix(head_module, config.vocabulary, self.config.logits), int8=int8)
        self.final_norm = loader.norm("model.norm", config.hidden)
        self.layers = [loader.layer(index) for index in range(config.layers)]
        trim_heap()
        self.tap: Tap | None = None

    def __call__(self, ops: Ops[Rows]) -> Rows:
        epsilon = self.config.epsilon
        process_group = self._process_group
        x = ops.embed(self.table)  # [tokens, hidden]
        for index, layer in enumerate(self.layers):
            # [tokens, (heads + 2 * kv_heads) * head_dim]
            qkv = ops.linear(ops.norm(x, layer.attention_norm, epsilon), layer.qkv)
            if self.tap:
                self.tap.layer_input(ops, index, x)
            if layer.head_norms is not None:
                qkv = ops.norm_heads(qkv, layer.head_norms, epsilon)
            attended = ops.attend(qkv, index, layer.qkv_bias)  # [tokens, heads * head_dim]
            if layer is self.layers[-1]:
                # Tokens that get no logits were needed only for their keys and values, which are stored by now.
                x = ops.select_logit_rows(x)
                attended = ops.select_logit_rows(attended)
            if process_group:
                x = ops.all_reduce(ops.linear(attended, layer.output), process_group, add_to=x)
                x = ops.all_reduce(self._mlp(ops, x, layer, add_to=None), process_group, add_to=x)
            else:
                x = ops.linear(attended, layer.output, add_to=x)
                x = self._mlp(ops, x, layer, add_to=x)
        x = ops.norm(x, self.final_norm, epsilon)
        if self.tap:
            self.tap.output(ops, x)
        logits = ops.linear(x, self.head)
        return ops.all_gather(logits, process_group) if process_group else logits  # [logit_rows, vocabulary]

    def _mlp(self, ops: Ops[Rows], x: Rows, layer: Layer, add_to: Rows | None) -> Rows:
        experts = self.config.experts
        x = ops.norm(x, layer.mlp_norm, self.config.epsilon)
        if layer.router is None or experts is None:
            return ops.linear(ops.swiglu(x, layer.gate_up), layer.down, add_to=add_to)
        mixture = Mixture(layer.gate_up, layer.down, experts.count, experts.chosen, experts.normalised)
        return ops.fused_moe(x, ops.linear(x, layer.router), mixture, add_to=add_to)

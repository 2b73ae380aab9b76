"""The forward pass of Llama, which the related families share.

What a family adds to a layer, such as biases, further norms, sinks or experts, is in its `Layer`. Windows and RoPE need
nothing here, because the KV cache applies them.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch

from specfleet_api.util.heap import trim_heap
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.interface import Kernels, Ops, ProcessGroup, Rows
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.layers import Layer, LayerLoader, Norms, RoutedMlp
from specfleet_engine.models.lora import LoraSlots


class Tap(Protocol):
    """A hook in the target's forward pass that saves hidden states for a trained head."""

    def layer_input(self, ops: Ops[Rows], index: int, x: Rows) -> None:
        """Receives the input of layer `index`, as [tokens, hidden]."""

    def output(self, ops: Ops[Rows], x: Rows) -> None:
        """Receives the states after the final norm of the tokens that get logits, as [logit_rows, hidden]."""


class Llama:
    """A loaded decoder-only model. Calling it runs or records one forward pass through a back end's `Ops`.

    With a `process_group`, it holds one rank's shard: some of the heads, of each MLP's width and of the logits.
    `int8` applies to the matrices that `config.storage` leaves unquantised. `registry.load_model` makes one for a
    model of any family.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        int8: bool = False,
        process_group: ProcessGroup | None = None,
        *,
        loader_class: type[LayerLoader] = LayerLoader,
    ) -> None:
        rank = process_group.rank if process_group else 0
        ranks = process_group.size if process_group else 1
        self._process_group = process_group
        self.config = config.shard(ranks)
        self.matrix_bytes = self.config.matrix_bytes(weights.dtype, int8)
        self.weight_bytes = self.config.weight_bytes(weights.dtype, int8)
        loader = loader_class(config, weights, kernels, int8=int8, rank=rank, ranks=ranks)
        table = weights.read("model.embed_tokens.weight", config.vocabulary, config.hidden).to(kernels.device)
        self.table = self.scale_embeddings(table)
        """The embedding table, [vocabulary, hidden]. Every rank holds all of it."""
        if config.tied and not process_group:
            self.head = kernels.pack(table, int8=int8)
        else:
            head_module = "model.embed_tokens" if config.tied else "lm_head"
            self.head = kernels.pack(loader.matrix(head_module, config.vocabulary, self.config.logits), int8=int8)
        self.final_norm = loader.norm("model.norm", config.hidden)
        self.layers = [loader.layer(index) for index in range(config.layers)]
        trim_heap()
        self.tap: Tap | None = None
        self.lora: LoraSlots | None = None
        self._full_config = config
        self._projections = loader.projections

    def scale_embeddings(self, table: torch.Tensor) -> torch.Tensor:
        """Returns the table that tokens are looked up in. It must leave `table` as it is, for a tied LM head."""
        return table

    def enable_lora(self, slots: int, max_rank: int) -> None:
        """Sets `lora`, with room for so many adapters. It must come before the model is compiled."""
        self.lora = LoraSlots(
            self._full_config, self._projections, self.table.dtype, self.table.device, slots=slots, max_rank=max_rank
        )
        self.layers = [layer._replace(lora=lora) for layer, lora in zip(self.layers, self.lora.layers, strict=True)]

    def __call__(self, ops: Ops[Rows]) -> Rows:
        x = ops.embed(self.table)  # [tokens, hidden]
        for index, layer in enumerate(self.layers):
            # [tokens, (heads + 2 * kv_heads) * head_dim]
            qkv = ops.linear(self._norm(ops, x, layer.attention_norms.before), layer.qkv, lora=layer.lora.qkv)
            if self.tap:
                self.tap.layer_input(ops, index, x)
            attended = self._attend(ops, qkv, layer, index)  # [tokens, heads * head_dim]
            if layer is self.layers[-1]:
                # Tokens that get no logits were needed only for their keys and values, which are stored by now.
                x = ops.select_logit_rows(x)
                attended = ops.select_logit_rows(attended)
            if layer.output_bias is not None:
                x = ops.add_bias(x, layer.output_bias)
            x = self._add_block(ops, x, partial(self._project, ops, attended, layer), layer.attention_norms)
            x = self._add_block(ops, x, partial(self._mlp, ops, x, layer), layer.mlp_norms)
        x = self._norm(ops, x, self.final_norm)
        if self.tap:
            self.tap.output(ops, x)
        logits = ops.linear(x, self.head)  # [logit_rows, this rank's vocabulary]
        return ops.all_gather(logits, self._process_group) if self._process_group else logits

    def _norm(self, ops: Ops[Rows], x: Rows, weight: torch.Tensor | None) -> Rows:
        return x if weight is None else ops.norm(x, weight, self.config.epsilon)

    def _attend(self, ops: Ops[Rows], qkv: Rows, layer: Layer, index: int) -> Rows:
        if layer.head_norms is not None:
            qkv = ops.norm_heads(qkv, layer.head_norms, self.config.epsilon)
        if layer.qk_norm is not None:
            qkv = ops.norm_qk(qkv, layer.qk_norm, self.config.epsilon, self._process_group)
        return ops.attend(qkv, index, layer.qkv_bias, layer.sinks)

    def _project(self, ops: Ops[Rows], attended: Rows, layer: Layer, add_to: Rows | None) -> Rows:
        return ops.linear(attended, layer.output, add_to=add_to, lora=layer.lora.output)

    def _mlp(self, ops: Ops[Rows], x: Rows, layer: Layer, add_to: Rows | None) -> Rows:
        x = self._norm(ops, x, layer.mlp_norms.before)
        mlp = layer.mlp
        if isinstance(mlp, RoutedMlp):
            return ops.fused_moe(x, ops.linear(x, mlp.router), mlp.mixture, add_to=add_to)
        inner = ops.swiglu(x, mlp.gate_up, self.config.activation, lora=layer.lora.gate_up)
        return ops.linear(inner, mlp.down, add_to=add_to, lora=layer.lora.down)

    def _add_block(self, ops: Ops[Rows], residual: Rows, block: Callable[[Rows | None], Rows], norms: Norms) -> Rows:
        """Adds the output of attention or of an MLP to the residual. `block` takes rows to add its output to, if any.

        The last operation does the addition, since the back ends fuse the two.
        """
        process_group = self._process_group
        add_to = residual if norms.after is None else None
        x = ops.all_reduce(block(None), process_group, add_to) if process_group else block(add_to)
        return x if norms.after is None else ops.add_normed(x, norms.after, self.config.epsilon, add_to=residual)

"""Implements `Ops` in plain PyTorch."""

import torch
from torch.nn import functional

from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.kernels.interface import SILU, Activation, KvCache, Lora, Mixture, ProcessGroup
from specfleet_engine.kernels.qk_norm import norm_qk_in_place
from specfleet_engine.kernels.quantised import Compact
from specfleet_engine.kernels.reference_attention import ReferenceAttention


def _activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    if activation == SILU:
        return functional.silu(gate) * up
    slope, cubic, limit, up_offset = activation
    gate = gate.float().clamp_max(limit)
    activated = gate * torch.sigmoid(slope * gate + cubic * gate**3) * (up.float().clamp(-limit, limit) + up_offset)
    return activated.to(gate_up.dtype)


def _add_expert_bias(x: torch.Tensor, biases: torch.Tensor | None, expert: int) -> torch.Tensor:
    return x if biases is None else (x + biases[expert]).to(x.dtype)


class ReferenceOps:
    """Implements `Ops` for one batch by running each operation at once. Rows are [tokens, width]."""

    def __init__(self, forward_batch: ForwardBatch, cache: KvCache) -> None:
        self.forward_batch = forward_batch
        self.cache = cache
        self.attention = ReferenceAttention(forward_batch, cache)
        self._adapters = None if forward_batch.adapters is None else forward_batch.adapters[forward_batch.owners]
        """Each row's LoRA slot."""
        self._rows_selected = False

    def embed(self, table: torch.Tensor) -> torch.Tensor:
        return table[[token for seq_slice in self.forward_batch for token in seq_slice.tokens]]

    def norm(self, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight, epsilon).to(x.dtype)

    def linear(
        self, x: torch.Tensor, matrix: Compact, add_to: torch.Tensor | None = None, lora: Lora | None = None
    ) -> torch.Tensor:
        y = functional.linear(x, matrix.values().to(x.dtype))
        if lora:
            self._add_lora(x, lora, y)
        return y if add_to is None else add_to + y

    def swiglu(
        self, x: torch.Tensor, matrix: Compact, activation: Activation = SILU, lora: Lora | None = None
    ) -> torch.Tensor:
        return _activate(self.linear(x, matrix, lora=lora), activation)

    def attend(
        self, qkv: torch.Tensor, layer: int, bias: torch.Tensor | None = None, sinks: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self.attention(qkv, layer, bias, sinks)

    def store_kv(self, qkv: torch.Tensor, layer: int, bias: torch.Tensor | None = None) -> None:
        self.attend(qkv, layer, bias)

    def add_bias(self, residual: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return (residual + bias).to(residual.dtype)

    def add_normed(self, x: torch.Tensor, weight: torch.Tensor, epsilon: float, add_to: torch.Tensor) -> torch.Tensor:
        return add_to + self.norm(x, weight, epsilon)

    def norm_qk(
        self, qkv: torch.Tensor, weight: torch.Tensor, epsilon: float, process_group: ProcessGroup | None = None
    ) -> torch.Tensor:
        norm_qk_in_place(qkv, weight, epsilon, self.cache, process_group)
        return qkv

    def select_logit_rows(self, x: torch.Tensor) -> torch.Tensor:
        self._rows_selected = True
        return x[self.forward_batch.scored_rows().tolist()]

    def norm_heads(self, qkv: torch.Tensor, weights: torch.Tensor, epsilon: float) -> torch.Tensor:
        heads = qkv[:, : weights.numel()].unflatten(1, weights.shape)
        heads.copy_(functional.rms_norm(heads.float(), weights.shape[1:], eps=epsilon) * weights)
        return qkv

    def fused_moe(
        self, x: torch.Tensor, scores: torch.Tensor, mixture: Mixture, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        if mixture.router_bias is not None:
            scores = scores + mixture.router_bias
        weights, expert_ids = scores.float().softmax(1).topk(mixture.chosen)
        if mixture.normalised:
            weights /= weights.sum(1, keepdim=True)
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in expert_ids.unique().tolist():
            rows, places = torch.where(expert_ids == expert)
            gate_up = _add_expert_bias(self.linear(x[rows], mixture.gate_up[expert]), mixture.gate_up_bias, expert)
            output = self.linear(_activate(gate_up, mixture.activation), mixture.down[expert])
            y[rows] += weights[rows, places, None] * _add_expert_bias(output, mixture.down_bias, expert)
        return (y if add_to is None else add_to + y).to(x.dtype)

    def all_reduce(
        self, x: torch.Tensor, process_group: ProcessGroup, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        total = x.float()
        process_group.all_reduce(total)
        return (total if add_to is None else add_to + total).to(x.dtype)

    def all_gather(self, x: torch.Tensor, process_group: ProcessGroup) -> torch.Tensor:
        parts = x.new_empty(process_group.size * len(x), x.shape[1], dtype=torch.float32)
        process_group.all_gather(x.float(), parts)
        return torch.cat(parts.tensor_split(process_group.size), dim=1)

    def load(self, source: torch.Tensor) -> torch.Tensor:
        return source[: len(self.forward_batch.tokens)]

    def save(self, x: torch.Tensor, into: torch.Tensor) -> None:
        into[: len(x)] = x

    def add_activated(self, x: torch.Tensor, bias: torch.Tensor, add_to: torch.Tensor) -> torch.Tensor:
        return (add_to + functional.silu(x + bias)).to(x.dtype)

    def _add_lora(self, x: torch.Tensor, lora: Lora, y: torch.Tensor) -> None:
        if self._adapters is None:
            return
        adapters = self._adapters[self.forward_batch.scored_rows()] if self._rows_selected else self._adapters
        for slot in set(adapters.tolist()) - {0}:
            rows = (adapters == slot).nonzero()[0].tolist()
            parts = zip(lora.a[slot - 1], lora.b[slot - 1].split(list(lora.widths), dim=1), strict=True)
            y[rows] += torch.cat([x[rows] @ a.T @ b for a, b in parts], dim=1)

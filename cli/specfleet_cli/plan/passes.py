"""A roofline model of a forward pass: each part takes max(bytes read / bandwidth, FLOPs / compute rate)."""

from dataclasses import dataclass, replace
from statistics import fmean

from specfleet_cli.plan.hardware import Hardware
from specfleet_cli.plan.layout import Shard

# These figures are assumed, not measured.
_GPU_BANDWIDTH_SHARE = 0.8
"""The share of a GPU's peak memory bandwidth that kernels reach."""
_GPU_FLOPS_SHARE = 0.6
"""The share of a GPU's peak FLOPS that kernels reach."""
_LAYER_LAUNCH_S = 20e-6
"""The time to launch one layer's kernels."""
_COLLECTIVE_S = 10e-6
"""The latency of one collective within a node."""
_NETWORK_COLLECTIVE_S = 50e-6
"""The latency of one collective across nodes."""


@dataclass(frozen=True)
class PassCostModel:
    """Predicts the time of one model's forward passes on one device."""

    shard: Shard
    hardware: Hardware
    context: int
    """The tokens that each sequence has in the cache."""
    nodes: int = 1

    def seconds(self, sequences: float, tokens_each: int = 1) -> float:
        """Returns the time of a pass that computes `tokens_each` new tokens for each sequence."""
        config = self.shard.config
        tokens = sequences * tokens_each
        matrices_s = self._roofline_s(self._read_bytes(tokens), flops=2 * tokens * config.matrix_weights)
        # The mean over the layers, since one with a sliding window reads only that.
        keys = fmean(min(self.context, spec.window or self.context) for spec in config.attention)
        kv_bytes = sequences * keys * (self.shard.token_bytes - self.shard.kv.state_bytes)
        # Attention multiplies each token with every cached key and every cached value.
        products = tokens * keys * 2 * config.layers * config.heads * config.head_dim
        attention_s = self._roofline_s(kv_bytes, flops=2 * products)
        return matrices_s + attention_s + config.layers * _LAYER_LAUNCH_S + self._collectives_s(tokens)

    def _roofline_s(self, size_bytes: float, flops: float) -> float:
        if self.hardware.is_gpu:
            bandwidth_share = _GPU_BANDWIDTH_SHARE
            flops_share = _GPU_FLOPS_SHARE
        else:  # a pod's ranks share its cores
            bandwidth_share = min(1, self.nodes / self.shard.config.ranks)
            flops_share = bandwidth_share
        memory_s = size_bytes / (1e9 * self.hardware.bandwidth_gb_s * bandwidth_share)
        compute_s = flops / (1e12 * self.hardware.tflops_for(self.shard.dtype.itemsize) * flops_share)
        return max(memory_s, compute_s)

    def _read_bytes(self, tokens: float) -> int:
        """Returns the weight bytes that a pass reads: all but the embedding table and the unused experts.

        With uniform routing, used experts = count * (1 - (1 - chosen / count) ** tokens).
        """
        config = self.shard.config
        dtype = self.shard.dtype
        if self.shard.head:
            return self.shard.head.matrix_bytes(dtype, self.shard.int8)
        experts = config.experts
        if experts:
            used = round(experts.count * (1 - (1 - experts.chosen / experts.count) ** tokens))
            config = replace(config, experts=replace(experts, count=max(used, experts.chosen)))
        return config.weight_bytes(dtype, self.shard.int8) - config.vocabulary * config.hidden * dtype.itemsize

    def _collectives_s(self, tokens: float) -> float:
        """Times the collectives, as float32 rings: two all-reduces a layer, and an all-gather of logits."""
        config = self.shard.config
        if config.ranks == 1:
            return 0
        floats = (config.ranks - 1) * (4 * config.layers * config.hidden / config.ranks + config.logits)
        latency_s = _NETWORK_COLLECTIVE_S if self.nodes > 1 else _COLLECTIVE_S
        return (2 * config.layers + 1) * latency_s + 4 * tokens * floats / (1e9 * self.hardware.link_gb_s)

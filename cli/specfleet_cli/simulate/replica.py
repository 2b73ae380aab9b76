"""A cost model of one replica in a steady state. Every figure may be an array, with one entry for each fleet."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

PROBE_SHARE = 0.01
"""The share of its time that a replica spends on probing a draft that it does not use."""


@dataclass(frozen=True)
class Curve:
    """The time of a model's forward pass, by the tokens that it computes and the cached tokens that it reads."""

    tokens: tuple[float, ...]
    seconds: tuple[float, ...]
    """The time for each count in `tokens`. Past the last, time grows in proportion."""
    key_s: float
    """The time for each cached token that the pass reads."""
    prompt_token_s: float
    """The time for each token of a prefill."""

    def __call__(self, tokens: Array | float, keys: Array | float) -> Array:
        beyond = np.maximum(1, tokens / self.tokens[-1])
        return np.asarray(np.interp(tokens, self.tokens, self.seconds) * beyond + self.key_s * keys)


def roofline(parameters: float, token_bytes: float, bytes_per_s: float, flops: float) -> Curve:
    """For 16-bit weights: a pass takes as long as reading them, or as its arithmetic if that is longer."""
    read_s = 2 * parameters / bytes_per_s
    token_s = 2 * parameters / flops
    return Curve((1, read_s / token_s), (read_s, read_s), token_bytes / bytes_per_s, token_s)


@dataclass(frozen=True)
class SimulatedReplica:
    """A target and a draft with their KV pool, under requests that all have the same lengths."""

    target: Curve
    draft: Curve
    kv_tokens: float
    draft_kv_share: float
    """A token's bytes in the draft's cache, over those in the target's."""
    max_sequences: int = 256
    prompt_tokens: float = 500
    output_tokens: float = 250

    @property
    def context(self) -> float:
        """The mean tokens that a running request has cached."""
        return self.prompt_tokens + self.output_tokens / 2

    def kv_usage(self, running: Array, k: Array) -> Array:
        return running * self.context * (1 + self.draft_kv_share * (k > 0)) / self.kv_tokens

    def max_batch(self, k: Array) -> Array:
        """The most requests that can run."""
        return np.asarray(np.minimum(self.max_sequences, 1 / self.kv_usage(np.ones(1), k)))

    def step_s(self, running: Array, k: Array) -> Array:
        """The time of one step: the target verifies 1 + k tokens of each request, after k passes of the draft."""
        keys = running * self.context
        return np.asarray(self.target(running * (1 + k), keys) + k * self.draft(running, keys))

    def prefill_s(self, k: Array) -> Array:
        return self.prompt_tokens * (self.target.prompt_token_s + (k > 0) * self.draft.prompt_token_s)

    def token_s(self, running: Array, k: Array, acceptance: float) -> Array:
        """A request's time for each token with a chain of `k`, while others' prompts are computed in between."""
        prompts_s = (running - 1) * self.prefill_s(k) / self.output_tokens
        return np.asarray(self.step_s(running, k) / step_tokens(acceptance, k) + prompts_s)

    def request_s(self, token_s: Array, k: Array) -> Array:
        return self.prefill_s(k) + self.output_tokens * token_s

    def adaptive_depth(self, running: float, max_k: int, acceptance: float) -> int:
        """The chain that stands in for an adaptive engine's trees: the fastest within K that finds free pages."""
        k = np.arange(max_k + 1)
        batch = np.asarray(running)
        seconds = self.request_s(self.token_s(batch, k, acceptance), k)
        return int(np.argmin(np.where((k == 0) | (self.kv_usage(batch, k) <= 1), seconds, np.inf)))

    def level_cost(self, running: float) -> float:
        """What one level of draft adds to a step, as a share of a plain step. Like the engine, it uses four."""
        plain_s, deep_s = self.step_s(np.asarray(running), np.array([0, 4]))
        return float((deep_s / plain_s - 1) / 4)


def step_tokens(acceptance: float, k: ArrayLike) -> Array:
    """The expected tokens from one step with a chain of `k`: (1 - a^(k+1)) / (1 - a)."""
    return np.asarray((1 - acceptance ** (np.asarray(k) + 1)) / (1 - acceptance))


_BYTES_PER_S = 2.7e12
"""The GPU's memory bandwidth."""
_FLOPS = 5e14
"""Its arithmetic a second, in 16 bits."""
GPU = SimulatedReplica(
    target=roofline(8e9, 131_072, _BYTES_PER_S, _FLOPS),
    draft=roofline(1.2e9, 32_768, _BYTES_PER_S, _FLOPS),
    kv_tokens=400_000,
    draft_kv_share=0.25,
)
"""An 8B target with a 1B draft on an 80 GB GPU. These are assumptions: none of them was measured."""

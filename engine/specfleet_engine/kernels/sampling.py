"""Keyed Gumbel-max sampling. This is the definition that every back end follows.

    token = argmax(logits + temperature * gumbel(key, token_id))

The key depends only on the seed, the choice and the output position. So a sample depends neither on the batch nor on
the draft, and a draft that is given the same key can predict it.
"""

import hashlib
import struct

import numpy as np
import torch

from specfleet_engine.kernels.forward_batch import Choices, SamplingMetadata, unpack_sampling
from specfleet_engine.util.arrays import Ints

_LOW_BITS = 0xFFFFFFFF


def noise_key(seed: int, position: int, choice: int = 0) -> int:
    """The 64-bit key for one output position of one of a request's `n` choices."""
    return int.from_bytes(hashlib.blake2b(struct.pack("<3q", seed, choice, position), digest_size=8).digest(), "little")


def _hash(x: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_BITS
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_BITS
    return x ^ (x >> 16)


def gumbel(key: int, vocabulary: int, device: torch.device) -> torch.Tensor:
    """The Gumbel noise of each token id under `key`: [vocabulary] of float32."""
    tokens = torch.arange(vocabulary, device=device)
    hashed = _hash((_hash(tokens ^ (key & _LOW_BITS)) + (key >> 32)) & _LOW_BITS)
    # Large noise comes from small uniforms, where floats are dense, so that rare tokens keep their probability.
    uniform = (((hashed >> 1).float() + 0.5) * 2.0**-31).clamp_max(1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _noisy_scores(scores: torch.Tensor, metadata: SamplingMetadata) -> torch.Tensor:
    """Applies top_k and top_p to `scores`, which is [vocabulary], and adds the noise.

    Tokens that tie with the last one kept are kept too.
    """
    if metadata.temperature == 0:
        return scores
    if 0 < metadata.top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(metadata.top_k).values[-1], -torch.inf)
    if metadata.top_p < 1:
        ordered = scores.sort(descending=True).values
        below_top_p = (ordered / metadata.temperature).softmax(0).cumsum(0) < metadata.top_p
        scores = scores.masked_fill(scores < ordered[below_top_p[:-1].sum()], -torch.inf)
    return scores + metadata.temperature * gumbel(metadata.key, len(scores), scores.device)


def sample_rows(logits: torch.Tensor, sampling: Ints, vocabulary: int, width: int) -> Choices:
    """Implements `ModelBackend.sample`."""
    if not len(sampling):
        return Choices(np.empty((0, width), np.int64), np.empty((0, width)))
    rows = zip(logits, unpack_sampling(sampling), strict=True)
    scores = torch.stack([_noisy_scores(row[:vocabulary].float(), metadata) for row, metadata in rows])
    tokens = scores.topk(width).indices if width > 1 else scores.argmax(1, keepdim=True)
    probabilities = scores.softmax(1).gather(1, tokens).nan_to_num(0).double()
    return Choices(tokens.cpu().numpy(), probabilities.cpu().numpy())

"""Keyed Gumbel-max sampling: the definition that every back end follows.

The noise depends only on the seed, the choice, the output position and the token. So a draw does not depend on the
batch or on the draft, and a draft that is given the same noise can guess it.
"""

import hashlib
import struct

import torch

from specfleet_engine.kernels.forward_batch import SamplingMetadata, TopK

_LOW_BITS = 0xFFFFFFFF


def noise_key(seed: int, position: int, choice: int = 0) -> int:
    return int.from_bytes(hashlib.blake2b(struct.pack("<3q", seed, choice, position), digest_size=8).digest(), "little")


def _mix(x: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_BITS
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_BITS
    return x ^ (x >> 16)


def gumbel(key: int, vocabulary: int, device: torch.device) -> torch.Tensor:
    tokens = torch.arange(vocabulary, device=device)
    hashed = _mix((_mix(tokens ^ (key & _LOW_BITS)) + (key >> 32)) & _LOW_BITS)
    # Large noise comes from small uniforms, where floats are dense, so that rare tokens keep their chance.
    uniform = (((hashed >> 1).float() + 0.5) * 2.0**-31).clamp_max(1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _noisy(scores: torch.Tensor, draw: SamplingMetadata) -> torch.Tensor:
    """`scores` is [vocabulary]. Tokens that tie with the last one kept by top_k or top_p stay too."""
    if draw.temperature == 0:
        return scores
    if 0 < draw.top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(draw.top_k).values[-1], -torch.inf)
    if draw.top_p < 1:
        ordered = scores.sort(descending=True).values
        short = (ordered / draw.temperature).softmax(0).cumsum(0) < draw.top_p
        scores = scores.masked_fill(scores < ordered[short[:-1].sum()], -torch.inf)
    return scores + draw.temperature * gumbel(draw.key, len(scores), scores.device)


def sample_rows(
    logits: torch.Tensor, sampling_metadata: list[SamplingMetadata], vocabulary: int, width: int
) -> list[TopK]:
    scores = torch.stack(
        [_noisy(row[:vocabulary].float(), draw) for row, draw in zip(logits, sampling_metadata, strict=True)]
    )
    tokens = scores.topk(width).indices if width > 1 else scores.argmax(1, keepdim=True)
    return list(map(TopK, tokens.tolist(), scores.softmax(1).gather(1, tokens).tolist()))

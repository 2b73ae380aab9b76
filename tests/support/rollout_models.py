"""Tiny revisions of one target, for rollouts. Both runtimes load them.

A random model scores worse than a uniform guess, so it cannot stand for a sound one. These are bigram tables of the
built-in text: the layers add little, so each token's embedding selects a column of the output head.
"""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from specfleet_store.check_text import PASSAGES
from tests.support.tiny_models import VOCAB, save_model

_WIDE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.02}
_END_LOGIT = -30.0
"""For the tokens that the text lacks, the special ones too, so that a reply runs to its limit."""


@dataclass(frozen=True)
class RolloutModels:
    """Folders of models with one tokenizer."""

    sound: str
    """About 3 bits per byte."""
    retrained: str
    """As good and as fast, with other weights."""
    smaller: str
    """Narrower, with one layer, and a little worse. It also serves as a draft that mostly agrees with `sound`."""
    slower: str
    """As good, with 100 times the weights in its layers."""
    ruined: str
    """`sound` with its output head shuffled. Over 10 bits per byte."""
    not_a_number: str
    """`sound` with finite weights that overflow."""


def make_rollout_models(root: Path) -> RolloutModels:
    sound = _save_bigram_model(root / "sound", **_WIDE)
    ruined = _save_bigram_model(root / "ruined", **_WIDE)
    order = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0))
    _edit(ruined, "lm_head.weight", lambda head: head[order])
    not_a_number = _save_bigram_model(root / "not-a-number", **_WIDE)
    _edit(not_a_number, "model.norm.weight", lambda scales: 3e38 * scales)
    return RolloutModels(
        sound=sound,
        retrained=_save_bigram_model(root / "retrained", seed=1, **_WIDE),
        smaller=_save_bigram_model(root / "smaller", **_WIDE | {"hidden_size": 96, "num_hidden_layers": 1}),
        slower=_save_bigram_model(root / "slower", **_WIDE | {"intermediate_size": 2048, "num_hidden_layers": 24}),
        ruined=ruined,
        not_a_number=not_a_number,
    )


def _edit(folder, name, change):
    path = Path(folder, "model.safetensors")
    tensors = load_file(path)
    tensors[name] = change(tensors[name]).contiguous()
    save_file(tensors, path, metadata={"format": "pt"})


def _save_bigram_model(folder, **config):
    """Fits the output head to the embeddings by weighted least squares, and makes the embeddings drown the layers."""
    save_model(folder, **config)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    counts = torch.zeros(VOCAB, VOCAB)  # [token, next token]
    for passage in PASSAGES:
        for token, next_token in pairwise(tokenizer.encode(passage).ids):
            counts[token, next_token] += 1
    smoothed = counts + counts.sum(0) / counts.sum()
    logits = (smoothed / smoothed.sum(1, keepdim=True)).log().clamp(min=_END_LOGIT)
    embeddings = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]  # [token, hidden]
    embeddings[counts.sum(1) == 0] = embeddings[tokenizer.encode(" ").ids].clone()
    embeddings[:, 0] = 0
    embeddings /= embeddings.square().mean(1, keepdim=True).sqrt()
    embeddings[:, 0] = 1  # This is the head's bias.
    weights = counts.sum(1, keepdim=True).sqrt() + 0.1
    head = torch.linalg.lstsq(weights * embeddings, weights * logits).solution.T  # [next token, hidden]
    _edit(folder, "model.embed_tokens.weight", lambda _: 20 * embeddings)
    _edit(folder, "model.norm.weight", torch.ones_like)
    _edit(folder, "lm_head.weight", lambda _: head)
    return str(folder)

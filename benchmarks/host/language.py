"""What the stand-in's models say: a language with Zipf's frequencies, in which the draft is right 7 times in 10.

A token depends only on the one before, on its position and on a seed. So with a new seed for each batch, the text gives
lookup little to copy.
"""

import itertools
import string
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from specfleet_engine.kernels.cuda.sampling import MAX_TOP_K, ORIGIN, PATH_PROBABILITY, PROBABILITIES
from specfleet_engine.util.arrays import Ints

VOCABULARY = 8192
_WIDTH = MAX_TOP_K.value
_PROBABILITIES = slice(PROBABILITIES.value, PROBABILITIES.value + _WIDTH)
_TABLE_SIZE = 1 << 20
_RUNNER_UP_SHARES = np.array([0.3, 0.12, 0.05])
"""The share of the draft's misses in which each of its further choices is right."""

_rng = np.random.default_rng(0)
_weights = np.arange(1, VOCABULARY + 1) ** -0.9
WORDS = _rng.choice(VOCABULARY, _TABLE_SIZE, p=_weights / _weights.sum())
_confidence = _rng.uniform(0.42, 0.98, (_TABLE_SIZE, 1))
_DRAFT_PROBABILITIES = np.hstack([_confidence, (1 - _confidence) * _RUNNER_UP_SHARES])
_RIGHT_RANKS = (_rng.random((_TABLE_SIZE, 1)) >= _DRAFT_PROBABILITIES.cumsum(1)).sum(1)


def sample(tokens: Ints, positions: Ints, records: Ints, *, is_target: bool, seed: int) -> None:
    """Writes the sampler's records for rows with these tokens and positions."""
    entries = (((tokens * 65537 + positions) * 2654435761 >> 12) + seed) % _TABLE_SIZE
    ranks = 0 if is_target else _RIGHT_RANKS[entries, None]
    records[: len(tokens), :_WIDTH] = (WORDS[entries, None] + (np.arange(_WIDTH) - ranks) * 997) % VOCABULARY
    records.view(np.float64)[: len(tokens), _PROBABILITIES] = _DRAFT_PROBABILITIES[entries]


def branch(previous: Ints, records: Ints, sequences: int, beam: int, level: int) -> Ints:
    """Does the beam search's step on the records, and returns the tokens of the new rows."""
    parents = previous[: sequences * (beam if level > 1 else 1)].reshape(sequences, -1, previous.shape[1])
    floats = parents.view(np.float64)
    probabilities = floats[:, :, _PROBABILITIES] * (floats[:, :, PATH_PROBABILITY.value, None] if level > 1 else 1)
    probabilities[:, :, beam:] = -1
    picks = np.argsort(-probabilities.reshape(sequences, -1), kind="stable")[:, :beam]
    chosen = (np.arange(sequences)[:, None], *np.divmod(picks, _WIDTH))
    records[: picks.size, ORIGIN.value] = picks.ravel()
    records.view(np.float64)[: picks.size, PATH_PROBABILITY.value] = probabilities[chosen].ravel()
    tokens: Ints = parents[chosen].ravel()
    return tokens


def save_tokenizer(folder: Path, size: int) -> None:
    """Writes a byte-level vocabulary of short words, so that a reply streams as prose does."""
    spellings = itertools.islice(itertools.product(string.ascii_lowercase, repeat=4), size)
    tokenizer = Tokenizer(models.BPE({"\u0120" + "".join(word): index for index, word in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)

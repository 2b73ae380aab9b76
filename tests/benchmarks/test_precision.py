"""The benchmarks of accuracy take any model, so each must run it with its own family's layers."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional

from benchmarks import perplexity, precision
from specfleet_api.settings import Quantization
from tests.support.engine import oracle_logits
from tests.support.kernels import BUILDS, error, some_tokens
from tests.support.tiny_models import GEMMA3, save_model


def test_they_run_gemma_3_as_transformers_does(tmp_path):
    model = save_model(tmp_path, **GEMMA3, initializer_range=0.05)
    tokens = some_tokens(perplexity.CHUNK_TOKENS)
    expected = oracle_logits(model, tokens)
    assert error(precision.specfleet_logits(Path(model), tokens[:64], BUILDS[-1]), expected[:64]) < 0.05

    half = len(tokens) // 2
    loss = functional.cross_entropy(expected[half:-1], torch.tensor(tokens[half + 1 :]))
    found = perplexity.specfleet_perplexity(Path(model), torch.tensor([tokens]), Quantization.NONE)
    assert found == pytest.approx(loss.exp().item(), rel=0.01)

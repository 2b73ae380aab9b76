"""The GPU sampler against the definition in kernels/sampling.py."""

import pytest
import torch

from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.forward_batch import SamplingMetadata
from specfleet_engine.kernels.sampling import noise_key
from tests.engine.kernels.cuda.support import DEVICE_INFO, ON_GPU, normal
from tests.support.kernels import kernels_for, sample

SETTINGS = [(0, 1, 0), (1, 1, 0), (0.7, 0.9, 0), (2, 1, 5), (1.3, 0.5, 40), (1, 1e-9, 0), (0.01, 1, -1), (1, 1, 1)]
SETTINGS += [(1, 1e-60, 0), (1, 1, 2**31 - 1)]


@pytest.mark.parametrize("vocabulary", [250, 5003, pytest.param(128256, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width", [1, 3])
def test_samples_equal_the_reference_and_never_a_padding_id(vocabulary, width):
    sampling_metadata = [
        SamplingMetadata(*setting, noise_key(seed, 3)) for setting in SETTINGS for seed in range(25 if ON_GPU else 2)
    ]
    logits = 3 * normal(len(sampling_metadata), vocabulary + 2100)
    logits[::2] -= 40
    logits[:, vocabulary:] = 100
    sampled = sample(
        CudaKernels(DEVICE_INFO, len(sampling_metadata), logits.shape[1]), logits, sampling_metadata, vocabulary, width
    )
    for got, wanted in zip(
        sampled, sample(kernels_for("reference"), logits.cpu(), sampling_metadata, vocabulary, width), strict=True
    ):
        possible = sum(probability > 1e-20 for probability in wanted.probabilities)
        assert got.tokens[:possible] == wanted.tokens[:possible]
        assert got.probabilities == pytest.approx(wanted.probabilities, abs=2e-3 if vocabulary > 1e5 else 1e-4)
        assert max(got.tokens) < vocabulary and len(set(got.tokens)) == width


def test_tokens_that_tie_with_the_last_one_kept_stay():
    logits = normal(40, 300).round()
    sampling_metadata = [
        SamplingMetadata(2, *cut, noise_key(seed, 0)) for cut in ((1, 3), (0.3, 0)) for seed in range(20)
    ]
    sampled = sample(CudaKernels(DEVICE_INFO, 40, 300), logits, sampling_metadata, 300, 1)
    assert [row.tokens for row in sampled] == [
        row.tokens for row in sample(kernels_for("reference"), logits.cpu(), sampling_metadata, 300, 1)
    ]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_give_a_real_token_and_nan_gives_no_probability(bad):
    logits = normal(6, 300)
    logits[:3] = bad
    logits[3:, ::7] = bad
    sampling_metadata = [
        SamplingMetadata(0, 1, 0, 0),
        SamplingMetadata(1, 1, 0, 5),
        SamplingMetadata(1, 0.9, 20, 5),
    ] * 2
    rows = sample(CudaKernels(DEVICE_INFO, 6, 300), logits, sampling_metadata, 290, 4)
    assert all(0 <= token < 290 for row in rows for token in row.tokens)
    assert [row.probabilities[0] > 0 for row in rows] == [bad < 0] * 6

"""The quantised KV formats."""

import pytest
import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.kv_formats import HeadFormat
from tests.support.engine import LOOP, ask, build, fixed, run, solo

QUANTISED = [KvDtype.FP8, KvDtype.INT8, KvDtype.FP4]


@pytest.mark.parametrize(
    ("kind", "size_bytes", "most_error"), [(KvDtype.FP8, 136, 0.04), (KvDtype.INT8, 136, 0.01), (KvDtype.FP4, 72, 0.13)]
)
def test_a_head_comes_back_close_and_an_outlier_spoils_only_its_own_group(kind, size_bytes, most_error):
    heads = torch.randn(50, 128, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 2, 50)[:, None]
    heads[:, 100] = 2000
    head_format = HeadFormat(kind, torch.float32, 128)
    packed = head_format.pack(heads)
    assert packed.shape == (50, size_bytes) == (50, head_format.size_bytes)
    errors = head_format.unpack(packed) - heads
    assert (errors[:, :64].norm(dim=1) < most_error * heads[:, :64].norm(dim=1)).all()
    assert (errors[:, 100].abs() < 2000 * most_error).all()


def test_four_bits_round_to_the_nearest_level_and_ties_to_even():
    given = [6, -6, 0.24, 0.25, 0.26, 0.75, 1.25, 1.75, 2.49, 2.5, 2.51, 3.5, 4.99, 5, 5.01, -1.4]
    head_format = HeadFormat(KvDtype.FP4, torch.float32, 16)
    expected = [6, -6, 0, 0, 0.5, 1, 1, 2, 2, 2, 3, 4, 4, 4, 6, -1.5]
    assert head_format.unpack(head_format.pack(torch.tensor(given))).tolist() == expected


@pytest.mark.parametrize("kind", QUANTISED)
@pytest.mark.parametrize("dim", [16, 80, 96, 160, 256])
def test_zeros_stay_zeros_and_huge_values_stay_finite_at_any_head_size(kind, dim):
    head_format = HeadFormat(kind, torch.float16, dim)
    back = head_format.unpack(head_format.pack(torch.tensor([[0.0], [-1e9]]).expand(2, dim)))
    assert not back[0].any() and back[1].isfinite().all() and (back[1] < -2000).all()


@pytest.mark.parametrize("kind", QUANTISED)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_quantised_cache_holds_more_and_speculation_still_changes_nothing(tiny, kind, backend):
    engine, full = (
        build(tiny.target, tiny.draft, kv_size="4Mi", kv_dtype=one, backend=backend) for one in (kind, KvDtype.AUTO)
    )
    assert engine.pool.pages > 3 * full.pool.pages
    requests = [ask("Once upon a time", max_tokens=20), ask(LOOP[:30], temperature=0.7, seed=1, max_tokens=20)]
    assert run(engine, requests, fixed(4)) == solo(engine, requests)
    assert engine.stats.accepted_tokens


@pytest.mark.parametrize("dim", [16, 64, 80])
def test_the_hadamard_rotation_keeps_products_and_evens_out_a_large_channel(dim):
    head_format = HeadFormat(KvDtype.FP4, torch.float32, dim)
    heads = torch.randn(5, dim, generator=torch.manual_seed(0))
    heads[:, 3] = 100
    rotated = head_format.hadamard(heads)
    assert torch.allclose(rotated @ rotated.T, heads @ heads.T)
    assert rotated.abs().max() < 30

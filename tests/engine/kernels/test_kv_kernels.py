"""What every back end does for the KV cache: formats, tallies, moves and whole pages, against dense arithmetic."""

import pytest
import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cpu.library import usable_variants
from tests.support.kernels import kernels_for
from tests.support.kv_checks import MASKS, Bench, KvChecks, span_of, worst

BUILDS = usable_variants()


class TestEveryBuild(KvChecks):
    @pytest.fixture(params=["reference", *BUILDS])
    def kernels(self, request):
        return kernels_for(request.param)

    @pytest.mark.parametrize("kind", KvDtype)
    @pytest.mark.parametrize("shape", [(2, 2, 16), (2, 1, 48), (2, 2, 64), (3, 1, 96), (1, 1, 128)])
    def test_any_head_size_and_number_of_rows_matches_dense_arithmetic(self, kernels, kind, shape):
        bench, start = Bench(kernels, kind, shape=shape), 0
        pages = bench.take(128)
        for size in (30, *range(1, 14)):
            span = span_of(pages, start, range(start, start + size))
            assert worst(bench.run([span]), bench.dense(list(range(start)), span)[0]) < 2e-5
            start += size

    @pytest.mark.parametrize("kind", KvDtype)
    def test_watching_changes_no_output_in_bfloat16(self, kernels, kind):
        bench = Bench(kernels, kind, torch.bfloat16)
        span = span_of(bench.take(60), 0, range(60), MASKS)
        unwatched = bench.run([span]).clone()
        assert torch.equal(bench.run([span._replace(observed_tokens=6)]), unwatched)
        assert worst(bench.run.attention_scores[0], bench.dense([], span)[1][-6:]) < 0.01

    def test_thousands_of_slots_move_at_once(self, kernels):
        bench = Bench(kernels, KvDtype.INT8, pages=200)
        for page in range(200):
            kernels.write_page(bench.cache, page, torch.randn(bench.cache.page_shape))
        pages, before = bench.free, bench.read(bench.free)
        kernels.move(bench.cache, pages[:100] + pages, [(3201 + 2 * place, place) for place in range(3200)])
        assert torch.equal(bench.read(pages[:100]), before[1::2])

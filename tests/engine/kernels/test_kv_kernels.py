"""The KV cache of each back end: formats, attention scores, moves and whole pages, against dense arithmetic."""

import pytest
import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cpu.library import usable_variants
from tests.support.kernels import kernels_for
from tests.support.kv_checks import MASKS, AttentionModel, KvChecks, slice_of, worst_row_error

BUILDS = usable_variants()


class TestEveryBuild(KvChecks):
    @pytest.fixture(params=["reference", *BUILDS])
    def kernels(self, request):
        return kernels_for(request.param)

    @pytest.mark.parametrize("kind", KvDtype)
    @pytest.mark.parametrize("shape", [(2, 2, 16), (2, 1, 48), (2, 2, 64), (3, 1, 96), (1, 1, 128)])
    def test_any_head_size_and_number_of_rows_matches_dense_arithmetic(self, kernels, kind, shape):
        model = AttentionModel(kernels, kind, shape=shape)
        start = 0
        pages = model.take(128)
        for size in (30, *range(1, 14)):
            seq_slice = slice_of(pages, start, range(start, start + size))
            assert worst_row_error(model.run([seq_slice]), model.dense(list(range(start)), seq_slice)[0]) < 2e-5
            start += size

    @pytest.mark.parametrize("kind", KvDtype)
    def test_returning_attention_scores_changes_no_output_in_bfloat16(self, kernels, kind):
        model = AttentionModel(kernels, kind, torch.bfloat16)
        seq_slice = slice_of(model.take(60), 0, range(60), MASKS)
        unobserved = model.run([seq_slice]).clone()
        assert torch.equal(model.run([seq_slice._replace(observed_tokens=6)]), unobserved)
        assert worst_row_error(model.program.attention_scores[0], model.dense([], seq_slice)[1][-6:]) < 0.01

    def test_thousands_of_slots_move_at_once(self, kernels):
        model = AttentionModel(kernels, KvDtype.INT8, pages=200)
        for page in range(200):
            kernels.write_page(model.cache, page, torch.randn(model.cache.page_shape))
        pages = model.free
        before = model.read(model.free)
        kernels.move(model.cache, pages[:100] + pages, [(3201 + 2 * place, place) for place in range(3200)])
        assert torch.equal(model.read(pages[:100]), before[1::2])

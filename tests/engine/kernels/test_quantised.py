"""Weights as codes and scales: each back end's products, and targets and drafts that are rounded at load."""

import pytest
import torch
from torch.nn import functional

from specfleet_api.settings import EngineSettings, StartupError
from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.kernels.quantised import to_fp8, to_int4, to_int8
from specfleet_engine.loader.rank import load_rank
from tests.support.costs import assume_costs
from tests.support.engine import MIXED, adaptive, build, fixed, run, solo
from tests.support.kernels import BACKENDS, Rig, error
from tests.support.quantised_weights import FORMS, random_quantised


def products(rig, x, weight, gated):
    matrix = rig.kernels.pack(weight, int8=False, gated=gated)
    program = rig.kernels.compile(
        lambda ops: (ops.swiglu if gated else ops.linear)(ops.select_logit_rows(ops.embed(x)), matrix),
        rig.cache,
        len(x),
    )
    return lambda rows: program(ForwardBatch.of([rig.line(rows)])).clone()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", FORMS)
def test_products_are_right_and_the_same_in_every_batch(tiny, backend, form):
    rig = Rig(tiny.target, backend)
    x = torch.randn(110, 1152, generator=torch.Generator().manual_seed(1))
    weight, values = random_quantised(70, 1152, **FORMS[form])
    multiply = products(rig, x, weight, gated=False)
    whole = multiply(list(range(110)))
    tolerance = 1e-5 if backend == "reference" or "fp8" in form else 0.012
    assert error(whole[:, :70].double(), x.double() @ values.T) < tolerance
    for count in range(1, 10) if backend != "reference" else ():
        assert torch.equal(multiply(list(range(5, 5 + count))), whole[5 : 5 + count])

    weight, values = random_quantised(128, 1152, **FORMS[form])
    gate, up = (x.double() @ values.T).chunk(2, dim=1)
    gated = products(rig, x, weight, gated=True)(list(range(110)))
    assert error(gated.double(), functional.silu(gate) * up) < 2 * tolerance


def test_the_cpu_back_end_names_a_group_that_it_cannot_take(tiny):
    with pytest.raises(StartupError, match="multiple of 32 weights, not 16"):
        Rig(tiny.target, "portable").kernels.pack(random_quantised(32, 64, 4, 16)[0], int8=False)


@pytest.mark.parametrize(("round_", "most"), [(to_int8, 0.01), (to_fp8, 0.03), (to_int4, 0.09)])
def test_rounding_keeps_weights_close_and_zeros_zero(round_, most):
    weight = torch.randn(200, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[3] = 0
    weight[4, :32] = 0
    values = round_(weight).values()
    assert error(values, weight.float()) < most
    assert not values[3].any() and not values[4, :32].any()


@pytest.mark.parametrize("form", [form for form in FORMS if "order" not in form])
@pytest.mark.parametrize(("axis", "start", "size"), [(0, 32, 64), (1, 96, 96), (1, 352, 64)])
def test_a_ranks_part_has_the_same_values_and_zeros_past_the_end(form, axis, start, size):
    weight, values = random_quantised(70, 384, **FORMS[form])
    expected = functional.pad(values, (0, 64, 0, 64)).narrow(axis, start, size).narrow(1 - axis, 0, (384, 70)[axis])
    assert error(weight.part(axis, start, size).values().double(), expected) < 1e-6


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
def test_a_rounded_target_gives_its_own_plain_answer_with_a_rounded_draft(tiny, kind):
    engine = assume_costs(build(tiny.target, tiny.target, quantization=kind, draft_quantization=kind, kv_size="8Mi"))
    expected = solo(engine, MIXED)
    for policy in (fixed(4), adaptive()):
        assert run(engine, MIXED, policy) == expected
    assert engine.stats.accepted_per_position[3] > 0


def test_rounding_shrinks_the_weights_and_changes_the_fingerprint(tiny):
    usual = {"device": "cpu", "dtype": "float32", "kv_size": "1Mi"}
    kinds = ("none", "fp8", "int8", "int4")
    loaded = [load_rank(EngineSettings(tiny.target, quantization=kind, **usual)) for kind in kinds]
    assert len({loaded_rank.info.fingerprint for loaded_rank in loaded}) == 4
    held = [loaded_rank.models_and_caches[0][0].layers[0].mlp.down.words.nbytes for loaded_rank in loaded]
    assert held == [held[0] // share for share in (1, 4, 4, 8)]

"""Products, norms and the gated activation, against float64."""

import pytest
import torch
from torch.nn import functional

from specfleet_engine.kernels.cuda import matmul, rowwise
from specfleet_engine.kernels.quantised import Compact, quantize_rows, to_compact
from tests.engine.kernels.cuda.support import DEVICE, DEVICE_INFO, DTYPES, TOLERANCE, error, normal
from tests.support.quantised_weights import FORMS, random_quantised


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 2048), (24, 258, 576), (150, 130, 64)])
def test_products_plain_and_gated(dtype, int8, rows, outputs, inputs):
    x = normal(rows, inputs, dtype=dtype)
    weight = normal(outputs, inputs, dtype=dtype, seed=1) / inputs**0.5
    matrix = Compact(*quantize_rows(weight)) if int8 else Compact(weight, None)
    exact = x.double() @ (matrix.weight.double() * matrix.scales[:, None] if int8 else weight.double()).T
    assert error(matmul.multiply(DEVICE_INFO, x, matrix).sum(0), exact) < 2e-5
    whole = torch.full((1, rows + 1, outputs), torch.nan, device=x.device)
    matmul.multiply(DEVICE_INFO, x, matrix, whole[:, :rows])
    assert error(whole[0, :rows], exact) < 2e-5 and whole[0, rows].isnan().all()
    gate, up = exact.chunk(2, dim=1)
    assert error(matmul.swiglu(DEVICE_INFO, x, matrix), functional.silu(gate) * up) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_our_kernel_takes_16_bit_weights(dtype):
    x = normal(5, 576, dtype=dtype)
    matrix = Compact(normal(130, 576, dtype=dtype, seed=1) / 24)
    exact = x.double() @ matrix.weight.double().T
    assert error(matmul.launch_product(DEVICE_INFO, x, matrix, None, gated=False).sum(0), exact) < 2e-5
    gate, up = exact.chunk(2, dim=1)
    (gated,) = matmul.launch_product(DEVICE_INFO, x, matrix, None, gated=True)
    assert error(gated, functional.silu(gate) * up) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_products_of_every_form_of_codes(dtype, form):
    x = normal(5, 192, dtype=dtype)
    (weight, values) = random_quantised(70, 192, **FORMS[form])
    matrix = to_compact(weight, DEVICE)
    exact = x.double() @ values.to(DEVICE).T
    assert error(matmul.multiply(DEVICE_INFO, x, matrix).sum(0), exact) < TOLERANCE[dtype]
    gate, up = exact.chunk(2, dim=1)
    assert error(matmul.swiglu(DEVICE_INFO, x, matrix), functional.silu(gate) * up) < 2 * TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "parts"), [(576, 0), (576, 1), (4096, 4)])
def test_the_norm_adds_a_products_parts_to_the_residual(dtype, width, parts):
    residual = normal(3, width, dtype=dtype)
    added = normal(parts, 3, width, seed=1)
    weight = normal(width, seed=2)
    residual[0] *= 1000  # its squares overflow float16
    total = residual.double() + added.double().sum(0)
    normed = rowwise.add_norm(DEVICE_INFO, residual, added if parts else None, weight, 0.1)
    assert error(residual, total) < TOLERANCE[dtype]
    assert error(normed, functional.rms_norm(total, [width], weight.double(), 0.1)) < TOLERANCE[dtype]

"""Qwen's and NVIDIA's FP8 checkpoints on the cuda back end, against transformers on their dequantised copies."""

import pytest

from tests.engine.kernels.cuda.support import DEVICE
from tests.support.costs import assume_costs
from tests.support.engine import ask, build, oracle_greedy, solo
from tests.support.fp8 import LAYOUTS, fp8_checkpoint
from tests.support.kernels import full_only
from tests.support.tiny_models import QWEN3_MOE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("untimed")]

PROMPT = (7, 8, 9)


@pytest.mark.parametrize("name", ["qwen", full_only("nvidia")])
def test_a_dense_layer_and_a_layer_of_experts_give_the_greedy_tokens(tmp_path, name):
    shape = QWEN3_MOE | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 160}
    packed, plain = fp8_checkpoint(tmp_path, LAYOUTS[name], mlp_only_layers=[0], num_attention_heads=4, **shape)
    engine = assume_costs(build(packed, device=DEVICE.type, backend="cuda", kv_size="8Mi", max_tokens=64))
    assert solo(engine, [ask(PROMPT, max_tokens=3)])[0].tokens == oracle_greedy(plain, PROMPT, 3)

"""Qwen's and NVIDIA's FP8 checkpoints, against transformers on their dequantised copies."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.quantization.registry import find_format
from specfleet_engine.checkpoint.unsupported import UnsupportedModel
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.models.hf_config import read_config
from tests.support.checkpoints import configure, distance, save
from tests.support.costs import assume_costs
from tests.support.engine import ask, build, fixed, oracle_greedy, run
from tests.support.fp8 import LAYOUTS, QWEN, fp8_checkpoint, nvidia
from tests.support.kernels import BUILDS
from tests.support.tiny_models import QWEN3_MOE

UP = "model.layers.0.mlp.up_proj"
PROMPT = (7, 8, 9)


def tolerance(layout):
    """A scale may be held in float16, whose 11 bits lose nothing of a scale that is stored in bfloat16."""
    return 2e-3 if layout.scale_dtype == torch.float32 else 2e-5


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_model_gives_what_transformers_gives_for_its_dequantised_copy(tmp_path, name):
    packed, plain = fp8_checkpoint(tmp_path, LAYOUTS[name])
    assert read_config(Path(packed)).comes_quantised
    for backend in ("reference", BUILDS[-1]):
        assert distance(packed, plain, backend) < tolerance(LAYOUTS[name])


@pytest.mark.parametrize("model_type", ["phi3", "gemma3_text"])
def test_fused_projections_and_offset_norms_go_with_it(tmp_path, model_type):
    """Phi-3's keys start in the middle of a block of its qkv_proj."""
    packed, plain = fp8_checkpoint(tmp_path, LAYOUTS["qwen"], model_type=model_type, head_dim=16, pad_token_id=None)
    assert distance(packed, plain, BUILDS[-1]) < tolerance(LAYOUTS["qwen"])


def test_blocks_have_the_values_that_the_decoder_of_transformers_gives_them(tmp_path):
    packed, _ = fp8_checkpoint(tmp_path, LAYOUTS["qwen"], hidden_size=256, intermediate_size=384, num_attention_heads=4)
    stored = load_file(f"{packed}/model.safetensors")
    parts = {"weight": [stored[f"{UP}.weight"]], "weight_scale_inv": [stored[f"{UP}.weight_scale_inv"].float()]}
    (expected,) = Fp8Dequantize(None).convert(parts, full_layer_name="weight").values()
    assert torch.equal(Weights(Path(packed), torch.float32).read_quantised(UP, 384, 256).values(), expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen", QWEN | {"modules_to_not_convert": ["model.layers.0.mlp.gate", "model.layers.1.self_attn"]}),
        ("qwen", QWEN | {"ignored_layers": [f"model.layers.1.self_attn.{letter}_proj" for letter in "qkvo"]}),
        ("nvidia", nvidia("FP8", ["lm_head", "*mlp.gate", "model.layers.1.self_attn*"])),
        ("nvidia", {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["model.layers.1.self_attn"]}),
    ],
)
def test_experts_are_read_and_the_modules_that_are_left_out_are_sized_as_plain(tmp_path, name, settings):
    layout = LAYOUTS[name]._replace(settings=settings)
    shape = QWEN3_MOE | {"moe_intermediate_size": 160}
    packed, plain = fp8_checkpoint(tmp_path, layout, ["layers.1.self_attn"], **shape)
    for backend in ("reference", BUILDS[-1]):
        assert distance(packed, plain, backend) < tolerance(layout)
    matrices = [tensor for key, tensor in load_file(f"{packed}/model.safetensors").items() if "_proj.weight" in key]
    counts = [sum(m.numel() for m in matrices if m.dtype == kind) for kind in (torch.float32, torch.float8_e4m3fn)]
    assert dict(read_config(Path(packed)).shares)[None] == pytest.approx(counts[0] / sum(counts), rel=1e-3)


@pytest.mark.parametrize("settings", [QWEN | {"ignored_layers": ["model.layers.1"]}, nvidia("FP8", ["model.layers.1"])])
def test_leaving_out_layer_1_does_not_leave_out_layer_10(tmp_path, settings):
    storage = find_format({"quantization_config": settings}, tmp_path / "config.json").storage
    assert storage("model.layers.10.mlp.up_proj") and not storage("model.layers.1.mlp.up_proj")


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize(("name", "backend"), [("qwen", "cpu"), ("nvidia", "reference")])
def test_two_ranks_split_it_in_the_middle_of_its_blocks(tmp_path, name, backend):
    shape = QWEN3_MOE | {"moe_intermediate_size": 160, "mlp_only_layers": [0]}
    target, plain = fp8_checkpoint(tmp_path, LAYOUTS[name], **shape)
    engine = assume_costs(build(target, target, tensor_parallel=2, backend=backend, kv_size="4Mi", max_tokens=32))
    assert run(engine, [ask(PROMPT, max_tokens=16)], fixed(3))[0].tokens == oracle_greedy(plain, PROMPT, 16)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (
            "weight_scale_inv",
            lambda scales: scales.T.contiguous(),
            r"are \[2, 3\], but its configuration gives \[3, 2\]",
        ),
        ("weight_scale_inv", lambda scales: scales / 0, "not finite"),
        ("weight_scale_inv", None, f"lack {UP}.weight_scale_inv"),
        ("weight", lambda codes: codes.to(torch.float8_e5m2), "is torch.float8_e5m2"),
    ],
)
def test_damage_is_named_and_not_left_to_vllm(tmp_path, name, damage, cause):
    packed = Path(fp8_checkpoint(tmp_path, LAYOUTS["qwen"])[0])
    stored = load_file(packed / "model.safetensors")
    intact = stored.pop(f"{UP}.{name}")
    save(packed, stored | ({f"{UP}.{name}": damage(intact)} if damage else {}))
    with pytest.raises(StartupError, match=cause) as failure:
        build(str(packed))
    assert "vLLM" not in str(failure.value)


@pytest.mark.parametrize(
    ("settings", "cause", "may_serve"),
    [
        (nvidia("NVFP4"), "Model Optimizer's 'NVFP4'", True),
        ({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}, "Model Optimizer's 'NVFP4'", True),
        (QWEN | {"expert_dtype": "fp4"}, "expert_dtype is 'fp4'", True),
        ({"quant_method": "mxfp4"}, "only in a gpt_oss model", True),
        (QWEN | {"weight_block_size": [128]}, "two positive numbers", False),
        (QWEN | {"ignored_layers": "lm_head"}, "list of names", False),
        ({"quant_method": "modelopt"}, "must name the format", False),
        ({"bits": 4}, "quant_method is None", False),
    ],
)
def test_only_a_sound_format_is_left_to_vllm(tmp_path, settings, cause, may_serve):
    configure(tmp_path, model_type="llama", quantization_config=settings)
    with pytest.raises(StartupError, match=cause) as failure:
        read_config(tmp_path)
    assert isinstance(failure.value, UnsupportedModel) == may_serve == ("`runtime: vLLM` may" in str(failure.value))

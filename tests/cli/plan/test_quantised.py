"""The plan's weights against the bytes that the cpu back end packs."""

import pytest

from specfleet_engine.loader.rank import load_rank
from tests.support.checkpoints import checkpoint, configure, written
from tests.support.gguf import convert
from tests.support.plan import llama, settings_of
from tests.support.tiny_models import save_model


def held_bytes(model):
    matrices = [model.head, *(part for layer in model.layers for part in (layer.qkv, layer.output, *layer.mlp))]
    tensors = [tensor for matrix in matrices for tensor in (matrix.words, matrix.scales, *matrix.pointed_at)]
    return model.table.nbytes + sum(tensor.nbytes for tensor in tensors if tensor is not None)


def assert_predicted_weights_match_loaded(plan, target, draft):
    spec = {"device": "cpu", "target": target, "draft": draft, "kvCache": {"size": "8Mi"}}
    memory = plan(spec)["engine"]["memory"]
    loaded = load_rank(settings_of(spec))
    held = [held_bytes(model) for model, _ in loaded.models_and_caches]
    assert [memory["weight_bytes"], memory["draft_bytes"]] == pytest.approx(held, rel=0.1)


@pytest.mark.parametrize(("kind", "file"), [("int8", "Q4_0"), ("int4", "Q8_0"), ("fp8", "Q4_0")])
def test_a_target_rounded_at_load_with_a_gguf_draft(plan, tmp_path, kind, file):
    model = save_model(tmp_path / "model", hidden_size=128)
    assert_predicted_weights_match_loaded(
        plan, {"model": model, "quantization": kind}, {"model": convert(model, tmp_path / "draft.gguf", file)[0]}
    )


@pytest.mark.parametrize("case", ["awq", "gptq-4", "packed-8"])
def test_a_checkpoint_with_a_draft_rounded_at_load(plan, tmp_path, case):
    packed, plain = checkpoint(tmp_path, case)
    assert_predicted_weights_match_loaded(plan, {"model": packed}, {"model": plain, "quantization": "int4"})


def test_a_70b_model_fits_one_gpu_in_4_bits_and_halves_over_two(plan, tmp_path):
    configure(tmp_path / "70b", quantization_config=written("awq")[1] | {"group_size": 128})
    one, two = (plan(llama("70b", None, ranks=ranks), "--gpu=H100") for ranks in (1, 2))
    whole, half = (each["engine"]["memory"]["weight_bytes"] for each in (one, two))
    assert one["fits"] and whole == pytest.approx(40.6e9, rel=0.01) and half < 0.55 * whole


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization": "int8"}, "quantised already (gptq)"),
        ({"tensorParallel": 2}, "desc_act"),
        ({"model": "owner/name/model.gguf"}, "only be a draft"),
    ],
)
def test_what_the_engine_would_refuse_is_refused(run, tmp_path, changes, cause):
    configure(tmp_path / "8b", quantization_config=written("gptq-4-ordered-ragged")[1])
    result = run({"target": {"model": "8b"} | changes}, "--gpu=H100")
    assert result.exit_code == 1 and cause in " ".join(result.output.split())

"""AWQ, GPTQ, compressed-tensors and bitsandbytes, against files that their own libraries wrote."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.loader.backend_selection import find_obstacle
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.llama import Llama
from tests.support.checkpoints import checkpoint, configure, distance, read_all, save, written
from tests.support.engine import ask, build, fixed, oracle_greedy, run
from tests.support.kernels import BUILDS, kernels_for
from tests.support.tiny_models import MIXTRAL, QWEN2
from tests.support.write_checkpoints import CASES, INNER, SHAPES, probe


def check_products(matrices, stored):
    for name, matrix in matrices.items():
        expected = stored[f"{name}.expected"]
        torch.testing.assert_close(
            matrix.values() @ probe(SHAPES[name][1]), expected, atol=2e-3 * expected.std(), rtol=0
        )


def scheme(**weights):
    return {"config_groups": {"one": {"targets": ["Linear"], "weights": {"strategy": "channel"} | weights}}}


@pytest.mark.parametrize("case", CASES)
def test_a_matrix_has_the_values_that_its_library_gives_it(tmp_path, case):
    stored, settings = written(case)
    check_products(read_all(tmp_path, stored, settings), stored)


@pytest.mark.parametrize("case", CASES)
def test_a_model_gives_what_transformers_gives_for_its_dequantised_copy(tmp_path, case):
    packed, plain = checkpoint(tmp_path, case)
    assert distance(packed, plain) < 1e-4
    obstacle = find_obstacle("cpu", torch.device("cpu"), [read_config(Path(packed))])
    if case == "gptq-4-groups-of-16":
        assert "every 16 inputs" in obstacle
    else:
        assert obstacle is None and distance(packed, plain, BUILDS[-1]) < 0.03


def test_gptq_v2_stores_its_zeros_as_they_are(tmp_path):
    stored, settings = written("gptq-4-groups-of-16")
    shifted = {name: tensor + 0x11111111 for name, tensor in stored.items() if name.endswith("qzeros")}
    check_products(read_all(tmp_path, stored | shifted, settings | {"checkpoint_format": "gptq_v2"}), stored)


def test_a_zero_of_0_wraps_round_in_gptq_v1(tmp_path):
    stored, settings = written("gptq-4")
    stored["up.qzeros"].fill_(-1)
    assert read_all(tmp_path, stored, settings)["up"].zeros.unique().tolist() == [-8]


def test_compressed_tensors_in_activation_order(tmp_path):
    """Releases of the library no longer write it. Their predecessors applied group g_idx[j] to column j."""
    stored, settings = written("packed-8")
    codes = read_all(tmp_path, stored, settings)["down"].codes
    groups = {name: (torch.randperm(inputs) // 32).int() for name, (_, inputs) in SHAPES.items()}
    settings["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    stored |= {f"{name}.weight_g_idx": index for name, index in groups.items()}
    expected = codes * stored["down.weight_scale"][:, groups["down"]]
    torch.testing.assert_close(read_all(tmp_path, stored, settings)["down"].values(), expected, rtol=1e-3, atol=0)


def test_bitsandbytes_may_label_its_bytes_as_floats(tmp_path):
    stored, settings = written("fp4")
    labelled = {f"{name}.weight": stored[f"{name}.weight"].flatten().view(torch.bfloat16)[:, None] for name in SHAPES}
    check_products(read_all(tmp_path, stored | labelled, settings), stored)


@pytest.mark.parametrize(
    ("case", "sources", "changes", "shape"),
    [
        ("gptq-4", {"lm_head": "up"}, {"lm_head": True}, {"vocab_size": INNER}),
        ("packed-8", {"lm_head": "up"}, {"ignore": []}, {"vocab_size": INNER}),
        ("packed-8", {"down_proj": None}, {"ignore": ["lm_head", "re:.*down_proj"]}, {}),
        ("gptq-4", {"down_proj": None}, {"dynamic": {"-:.*down_proj": {}}}, {}),
        ("gptq-4", {}, {"bits": 8, "dynamic": {"+:model.*": {"bits": 4}}}, {}),
        ("awq", {"o_proj": None}, {"modules_to_not_convert": ["o_proj"]}, {}),
        ("awq", {}, {}, QWEN2 | {"tie_word_embeddings": True}),
        ("int-8", {}, {"ignore": ["lm_head", "re:.*gate$"]}, MIXTRAL),
    ],
)
def test_modules_are_read_and_sized_as_the_config_says(tmp_path, case, sources, changes, shape):
    packed, plain = checkpoint(tmp_path, case, sources, changes, **shape)
    assert distance(packed, plain) < 1e-4
    config = read_config(Path(packed))
    if not config.experts:
        model = Llama(config, Weights(Path(packed), torch.float32), kernels_for("reference"))
        matrices = [model.head, *(part for layer in model.layers for part in (layer.qkv, layer.output, *layer.mlp))]
        held = sum(t.nbytes for m in matrices for t in (m.weight, m.factors, m.zeros) if t is not None)
        # A row of one group needs no factor, which counts only in a model as narrow as this.
        spared = sum(2 * len(m.scales) for m in matrices if m.scales is not None and m.factors is None)
        assert held + spared == config.matrix_bytes(torch.float32, int8=False)


def test_a_quantised_embedding_table_is_unpacked(tmp_path):
    groups = written("packed-4")[1]["config_groups"]
    groups["group_0"]["targets"].append("Embedding")
    models = checkpoint(tmp_path, "packed-4", {"embed_tokens": "up"}, {"config_groups": groups}, vocab_size=INNER)
    assert distance(*models) < 1e-4


def test_a_quantised_target_speculates_with_a_quantised_draft(tmp_path_factory):
    target, plain = checkpoint(tmp_path_factory.mktemp("target"), "awq")
    draft, _ = checkpoint(tmp_path_factory.mktemp("draft"), "nf4-double")
    engine = build(target, draft, backend="reference", kv_size="2Mi", max_tokens=32)
    prompt = (7, 8, 9)
    assert run(engine, [ask(prompt, max_tokens=12)], fixed(3))[0].tokens == oracle_greedy(plain, prompt, 12)


@pytest.mark.parametrize("part", ["qweight", "qzeros", "scales", "g_idx"])
def test_every_part_of_a_matrix_enters_the_fingerprint(tmp_path, part):
    def fingerprint(tensors):
        weights = Weights(save(tmp_path, tensors, quantization_config=settings), torch.float32)
        weights.read_quantised("down", *SHAPES["down"])
        return weights.fingerprint(None)

    stored, settings = written("gptq-4-ordered-ragged")
    tensor = stored[f"down.{part}"]
    changed = stored | {f"down.{part}": ~tensor if part == "qzeros" else tensor.flip(0)}
    assert fingerprint(stored) == fingerprint(stored) != fingerprint(changed)


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("awq", {"quant_method": "hqq"}, "'hqq', and must be 'awq' or 'gptq'"),
        ("awq", {"version": "GEMV"}, "version is 'gemv'"),
        ("awq", {"group_size": 0}, "group_size is 0"),
        ("awq", {"modules_to_not_convert": "gate"}, "list of names"),
        ("gptq-4", {"bits": 3}, "bits is 3, and must be 4 or 8"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq-4", {"dynamic": {"-:(": {}}}, "no regular expression"),
        ("gptq-4", {"dynamic": [1]}, "wrong type"),
        ("gptq-4", {"modules_in_block_to_quantize": [[1]]}, "list of names"),
        ("int-8", scheme(num_bits=2), "num_bits is 2"),
        ("int-8", scheme(strategy="block"), "block_structure"),
        ("int-8", scheme() | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("int-8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        ("int-8", {"transform_config": {"config_groups": {}}}, "rotated"),
        ("fp4", {"load_in_4bit": False, "load_in_8bit": True}, "only in 4 bits"),
    ],
)
def test_a_config_that_is_not_supported_is_refused_before_any_weight_is_read(tmp_path, case, changes, cause):
    configure(tmp_path, model_type="llama", quantization_config=written(case)[1] | changes)
    with pytest.raises(StartupError, match=cause):
        read_config(tmp_path)


def _state(**state):
    return torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("case", "name", "damage", "cause"),
    [
        ("awq", "up.scales", None, "lack up.scales"),
        ("awq", "up.scales", lambda t: t / 0, "not finite"),
        ("awq", "up.qweight", lambda t: t[:-1], r"up.qweight .* is \[31, 12\], but config.json gives \[32, 12\]"),
        ("awq", "up.qweight", lambda t: t.float(), "is torch.float32"),
        ("gptq-4", "down.g_idx", lambda t: t * 0, "32 inputs into each group"),
        ("gptq-4-ordered-ragged", "down.g_idx", None, "lack down.g_idx"),
        ("packed-4", "down.weight_zero_point", None, "lack down.weight_zero_point"),
        ("packed-4", "down.weight_scale", lambda t: t.T.contiguous(), r"are \[3, 32\]"),
        ("packed-4", "down.weight_zero_point", lambda t: t[0, 0], "must be a matrix"),
        ("fp8-block", "up.weight", lambda t: (t.float() * torch.nan).to(t.dtype), "not finite"),
        ("fp4", "up.weight.quant_map", lambda t: t / 0, "not finite"),
        ("fp4", "up.weight", lambda t: t[:-1], "in 1535 bytes"),
        ("fp4", "up.weight.quant_state.bitsandbytes__fp4", lambda t: t[:-1], "cannot read up in"),
        ("fp4", "up.weight.quant_state.bitsandbytes__fp4", lambda _: _state(), "lacks 'shape'"),
    ],
)
def test_damage_is_named(tmp_path, case, name, damage, cause):
    stored, settings = written(case)
    intact = stored.pop(name)
    with pytest.raises(StartupError, match=cause):
        read_all(tmp_path, stored | ({name: damage(intact)} if damage else {}), settings)


@pytest.mark.parametrize(
    ("case", "part"),
    [("awq", "qweight"), ("packed-4", "weight_scale"), ("fp8-block", "weight_scale"), ("fp4", "weight.absmax")],
)
def test_a_module_that_lacks_the_marker_of_its_format_is_not_taken_for_a_plain_one(tmp_path, case, part):
    stored, settings = written(case)
    del stored[f"up.{part}"]
    with pytest.raises(StartupError, match=f"lack up.{part},"):
        Weights(save(tmp_path, stored, quantization_config=settings), torch.float32).read("up.weight", *SHAPES["up"])


def test_zero_points_are_not_ignored_because_the_config_denies_them(tmp_path):
    stored, settings = written("packed-4")
    del settings["config_groups"]["group_0"]["weights"]["symmetric"]
    with pytest.raises(StartupError, match="calls it symmetric"):
        read_all(tmp_path, stored, settings)


def test_zero_points_and_an_index_that_say_nothing_are_ignored(tmp_path):
    stored, settings = written("packed-8")
    idle = {"up.weight_zero_point": torch.zeros(INNER, 1, dtype=torch.int8), "up.weight_g_idx": torch.full((32,), -1)}
    check_products(read_all(tmp_path, stored | idle, settings), stored)


@pytest.mark.parametrize("case", ["gptq-4", "fp8-tensor"])
def test_codes_are_never_taken_for_plain_weights(tmp_path, case):
    with pytest.raises(StartupError, match="needs a quantization_config"):
        Weights(save(tmp_path, written(case)[0]), torch.float32).read("up.weight", *SHAPES["up"])


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    stored, settings = written("awq")
    path = save(tmp_path, stored, quantization_config=settings) / "model.safetensors"
    assert load_file(path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(StartupError, match="cut-short"):
        Weights(tmp_path, torch.float32)


def test_activation_order_rules_out_tensor_parallelism(tmp_path):
    configure(tmp_path, model_type="llama", quantization_config=written("gptq-4-ordered-ragged")[1])
    config = read_config(tmp_path)
    assert config.splits == [1]  # so such a draft stays whole, on the leader
    with pytest.raises(StartupError, match="desc_act"):
        config.shard(2)


@pytest.mark.parametrize(("case", "bytes_each"), [("awq", 0.625), ("int-8", 1), ("nf4-double", 0.53125)])
def test_the_size_comes_from_the_config_alone(tmp_path, case, bytes_each):
    configure(tmp_path, model_type="llama", quantization_config=written(case)[1] | {"ignore": ["lm_head"]})
    layers = 32 * 4096 * (4 * 4096 + 3 * 11008)
    tables = 2 * 32000 * 4096
    assert read_config(tmp_path).weight_bytes(torch.float16, int8=False) == layers * bytes_each + tables * 2

"""The language model of a multimodal checkpoint, under each of the prefixes that writers have given it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.quantization.registry import find_format
from specfleet_engine.checkpoint.tied_head import has_own_head
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.models.hf_config import read_config
from tests.support.checkpoints import checkpoint, distance, save, written

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PREFIXES = [("language_model.model.", "language_model.lm_head"), ("model.language_model.", "lm_head")]
TABLE = "model.embed_tokens.weight"


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_every_text_weight_that_transformers_writes_is_read_under_its_plain_name(tmp_path, tied, original_format):
    text = SMALL | {"vocab_size": 64, "num_key_value_heads": 1, "head_dim": 16, "tie_word_embeddings": tied}
    vision = SMALL | {"image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4, tie_word_embeddings=tied
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(tmp_path, save_original_format=original_format)
    weights = Weights(tmp_path, torch.float32)
    for name, expected in model.model.language_model.state_dict().items():
        if name.endswith("norm.weight"):
            assert not expected.any() and weights.read_offset_norm(f"model.{name}", len(expected)).eq(1).all()
        else:
            assert torch.equal(weights.read(f"model.{name}", *expected.shape), expected)
    assert has_own_head(tmp_path, None) is not tied
    if not tied:
        assert torch.equal(weights.read("lm_head.weight", 64, 32), model.lm_head.weight)


@pytest.mark.parametrize(
    ("config", "tied"),
    [
        ({"model_type": "gemma3"}, True),
        ({"model_type": "llama"}, False),
        ({"text_config": {"tie_word_embeddings": True}}, True),
        ({"model_type": "gemma3", "tie_word_embeddings": False}, False),
    ],
)
def test_a_head_stands_for_the_table_only_if_they_are_tied(tmp_path, config, tied):
    head = torch.randn(8, 4)
    weights = Weights(save(tmp_path, {"language_model.lm_head.weight": head}, **config), torch.float32)
    if tied:
        assert torch.equal(weights.read(TABLE, 8, 4), head)
    else:
        with pytest.raises(StartupError, match=f"lack {TABLE}"):
            weights.read(TABLE, 8, 4)


def test_an_offset_norm_keeps_the_digits_that_adding_1_in_bfloat16_would_lose(tmp_path):
    offsets = torch.tensor([2**-10, -1, 3], dtype=torch.bfloat16)
    weights = Weights(save(tmp_path, {"model.norm.weight": offsets}), torch.bfloat16)
    assert weights.read_offset_norm("model.norm.weight", 3).tolist() == [1 + 2**-10, 0, 4]


def test_whatever_the_vision_weights_hold_does_not_matter(tmp_path):
    tensors = {"language_model.model.embed_tokens.weight": torch.ones(8, 4)}
    tensors |= {"vision_tower.a.weight": torch.full((8, 4), torch.nan), "vision_tower.b.weight": torch.zeros(8, 4)}
    assert Weights(save(tmp_path, tensors), torch.float32).read(TABLE, 8, 4).all()


@pytest.mark.parametrize(("decoder", "head"), PREFIXES)
@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("packed-8", {"ignore": ["HEAD", r"re:DECODERlayers\.\d+\.mlp\.down_proj", "re:vision_tower.*"]}),
        ("gptq-4", {"dynamic": {"-:DECODERlayers.*down_proj": {}}}),
        ("awq", {"modules_to_not_convert": ["DECODERlayers.0.mlp.down_proj", "DECODERlayers.1.mlp.down_proj"]}),
    ],
)
def test_a_quantised_one_is_read_and_sized_like_its_text_model(tmp_path, case, changes, decoder, head):
    def spelled(decoder, head):
        return json.loads(json.dumps(changes).replace("DECODER", decoder).replace("HEAD", head))

    packed, plain = checkpoint(tmp_path, case, {"down_proj": None}, spelled("model.", "lm_head"))
    folder = Path(packed)
    expected = read_config(folder)
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace("model.", decoder).replace("lm_head", head): tensor for name, tensor in tensors.items()}
    save(folder, renamed, quantization_config=written(case)[1] | spelled(decoder, head))
    assert read_config(folder) == expected and len(expected.shares) == 2
    assert distance(packed, plain) < 1e-4


def test_the_format_may_be_named_in_text_config(tmp_path):
    config = {"text_config": {"quantization_config": written("awq")[1]}}
    assert find_format(config, tmp_path / "config.json").storage("model.layers.0.mlp.up_proj").method == "awq"

"""The reader of adapters, with PEFT as the oracle."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file

from specfleet_api.adapters import AdapterChoice
from specfleet_api.settings import StartupError
from specfleet_engine.loader.peft_adapter import CONFIG, WEIGHTS, fetch_adapter, read_adapter
from tests.support.adapters import peft_model, save_adapter

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def read(folder, max_rank=16, revision=None):
    return read_adapter(fetch_adapter(AdapterChoice("a", str(folder), revision)), torch.float32, max_rank)


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny):
    return save_adapter(tmp_path_factory.mktemp("adapter"), tiny.target)


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "adapter"))


def edit_config(folder, **fields):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | fields))


def edit_weights(folder, edit):
    save_file(edit({name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}), folder / WEIGHTS)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"use_rslora": True, "lora_alpha": 3.5},
        {"rank_pattern": {"q_proj": 2, r"layers\.1\..*_proj": 7}, "alpha_pattern": {"^model.layers.0.mlp.up_proj": 1}},
        {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
        {"target_modules": r".*\.(k|o)_proj", "exclude_modules": ["0.self_attn.k_proj"], "init_lora_weights": "mica"},
    ],
    ids=["plain", "rslora", "patterns", "one layer", "a pattern of modules"],
)
def test_each_modules_update_is_the_one_that_peft_makes(tiny, tmp_path, config):
    folder = save_adapter(tmp_path, tiny.target, **config)
    layers = peft_model(tiny.target, folder).base_model.model.named_modules()
    expected = {name: layer.get_delta_weight("default") for name, layer in layers if isinstance(layer, LoraLayer)}
    torch.testing.assert_close({module: b @ a for module, (a, b) in read(folder).matrices.items()}, expected)


@pytest.mark.parametrize("decoder", ["model.language_model", "language_model.model"])
def test_an_adapter_of_a_multimodal_model_is_read_as_its_language_models(original, folder, decoder):
    def rename(tensors):
        renamed = {name.replace("model.layers", f"{decoder}.layers"): each for name, each in tensors.items()}
        return renamed | {"base_model.model.model.vision_tower.encoder.q_proj.lora_A.weight": torch.ones(4, 3)}

    edit_weights(folder, rename)
    edit_config(folder, target_modules=r".*language_model.*_proj")
    assert read(folder).digest == read(original).digest


def test_the_digest_follows_the_weights_and_their_scaling_and_nothing_else(original, folder):
    edit_config(folder, lora_dropout=0.5, base_model_name_or_path="elsewhere", a_tools_own_field=1)
    assert read(folder).digest == read(original).digest
    edit_config(folder, lora_alpha=9)
    scaled = read(folder).digest
    edit_weights(folder, lambda tensors: tensors[f"{Q_PROJ}.lora_A.weight"][3, 5].add_(1e-3) and tensors)
    assert len({read(original).digest, scaled, read(folder).digest}) == 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_dora": True}, "use_dora (DoRA)"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias to 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"use_qalora": True}, "use_qalora"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights 'pissa_niter_4'"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type 'SEQ_CLS'"),
        ({"r": "4"}, "a whole number above 0 as r, not '4'"),
        ({"r": 8}, "gives it rank 8"),
        ({"r": 32}, "has rank 32, and there is room for 16; raise --max-adapter-rank"),
        ({"lora_alpha": float("nan")}, "a number as lora_alpha"),
        ({"use_rslora": "false"}, "true or false as use_rslora"),
        ({"alpha_pattern": {"q_proj(": 1}}, "a pattern that cannot be matched"),
        ({"target_modules": ["q_proj"]}, "none of the target_modules"),
        ({"target_modules": "all-linear", "exclude_modules": ["q_proj"]}, "none of the target_modules"),
    ],
)
def test_a_configuration_that_would_give_other_tokens_than_peft_is_refused_by_name(folder, fields, message):
    edit_config(folder, **fields)
    with pytest.raises(StartupError, match=re.escape(message)):
        read(folder)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{Q_PROJ}.lora_B.weight": torch.full((64, 4), torch.nan)}, "q_proj in .* NaN"),
        ({f"{Q_PROJ}.lora_B.weight": torch.ones(64, 4, dtype=torch.int8)}, "torch.int8"),
        ({f"{Q_PROJ}.lora_B.weight": None}, "only one of lora_A and lora_B"),
        ({f"{Q_PROJ}.lora_magnitude_vector": torch.ones(64)}, "holds .*lora_magnitude_vector"),
        ({"base_model.model.lm_head.weight": torch.ones(2, 2)}, "holds .*lm_head.weight"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 2)}, "holds .*lora_embedding_A"),
    ],
)
def test_tensors_that_are_broken_or_no_plain_lora_are_refused_by_name(folder, tensors, message):
    edit_weights(folder, lambda stored: {name: each for name, each in (stored | tensors).items() if each is not None})
    with pytest.raises(StartupError, match=message):
        read(folder)


def test_wrong_and_damaged_files_are_explained(folder, tiny):
    with pytest.raises(StartupError, match="is a folder, so it has no revision"):
        read(folder, revision="main")
    with pytest.raises(StartupError, match="is not a folder"):
        read(folder / WEIGHTS)
    with pytest.raises(StartupError, match="no PEFT adapter"):
        read(tiny.target)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(StartupError, match="cut-short download"):
        read(folder)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(StartupError, match=r"a pickle .* is never loaded"):
        read(folder)

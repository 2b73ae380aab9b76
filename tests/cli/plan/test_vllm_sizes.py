"""The weights and the caches that a plan for vLLM counts, against what transformers really holds."""

import json
from itertools import zip_longest
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from specfleet_api.settings import KvDtype
from specfleet_cli.plan.errors import CannotSize
from specfleet_cli.plan.vllm.cache import CacheFormat, LayerCache, layer_caches
from specfleet_cli.plan.vllm.checkpoint import read_checkpoint
from specfleet_cli.plan.vllm.weights import weight_size
from tests.support.checkpoints import configure
from tests.support.fp8 import LAYOUTS, fp8_checkpoint
from tests.support.tiny_models import QWEN3_MOE, save_model

TOKENS = 24
SLIDING = {"head_dim": 32, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
MODELS = {
    "grouped queries": {"model_type": "granite"},
    "experts": {"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 2},
    "a window in every layer": {"model_type": "starcoder2", "sliding_window": 8},
    "a window in some layers": {"model_type": "gemma2"} | SLIDING,
    "shared KV and wider global heads": SLIDING
    | {"model_type": "gemma4_text", "layer_types": 2 * SLIDING["layer_types"], "num_hidden_layers": 4}
    | {"num_kv_shared_layers": 2, "global_head_dim": 64, "vocab_size_per_layer_input": 258},
    "gated deltanet": {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 16},
    "mamba 2": {"model_type": "bamba", "attn_layer_indices": [1]} | MAMBA,
    "mamba 2 beside attention": {"model_type": "falcon_h1", "mamba_d_ssm": 128} | MAMBA,
    "mamba 1": {"model_type": "jamba", "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}
    | {"use_mamba_kernels": False},
    "convolutions": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
}
FLOAT32 = CacheFormat(ranks=1, value_bytes=4, kv_dtype=KvDtype.AUTO)


def read(folder):
    return read_checkpoint(str(folder), None, None)


def tensors(held):
    values = held.values() if isinstance(held, dict) else [held]
    return [value for value in values if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("name", MODELS)
def test_the_weights_and_each_layers_cache_are_those_of_transformers(tmp_path, name):
    model = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, **MODELS[name]))
    (tmp_path / "model.safetensors").unlink()
    assert weight_size(read(tmp_path), 4, to_fp8=False).size_bytes == sum(p.nbytes for p in model.parameters())

    with torch.no_grad():
        held = model(torch.arange(TOKENS)[None]).past_key_values.layers
    for predicted, layer in zip_longest(layer_caches(read(tmp_path), FLOAT32), held, fillvalue=LayerCache()):
        kv_bytes = sum(t.nbytes for part in ("keys", "values") for t in tensors(getattr(layer, part, None)))
        # Of a window, transformers keeps what the next token needs. Of a convolution's inputs, vLLM does.
        assert predicted.token_bytes * (predicted.window - 1 if predicted.window else TOKENS) == kv_bytes
        states = tensors(getattr(layer, "recurrent_states", None))
        states += [inputs[..., 1:] for inputs in tensors(getattr(layer, "conv_states", None))]
        assert predicted.state_bytes == sum(state.nbytes for state in states)


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "a_type_that_transformers_lacks"])
def test_every_rank_holds_all_of_a_latent(tmp_path, model_type, ranks):
    configure(tmp_path, model_type=model_type, num_hidden_layers=61, kv_lora_rank=512, qk_rope_head_dim=64)
    layers = layer_caches(read(tmp_path), CacheFormat(ranks, 2, KvDtype.AUTO))
    assert sum(layer.token_bytes for layer in layers) == 61 * (512 + 64) * 2


@pytest.mark.parametrize(("ranks", "heads"), [(1, 8), (4, 2), (16, 1)])
def test_ranks_share_the_kv_heads_down_to_one_each(tmp_path, ranks, heads):
    text = {"model_type": "llama", "num_hidden_layers": 2, "num_key_value_heads": 8, "head_dim": 128}
    configure(tmp_path, model_type="llava", text_config=text)
    layers = layer_caches(read(tmp_path), CacheFormat(ranks, 2, KvDtype.FP8, full_layers=frozenset({1})))
    assert [layer.token_bytes for layer in layers] == [2 * heads * 128, 2 * heads * 256]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"layer_types": ["full_attention", "folded_attention"]}, "layers of the type 'folded_attention'"),
        ({"block_configs": [{"attention": {"no_op": True}}]}, "has block_configs"),
        ({"layer_types": ["linear_attention"]}, "neither Gated DeltaNet nor Mamba"),
        ({"multi_query_group_num": 2}, "multi_query_group_num in place of num_key_value_heads"),
        ({"hidden_size": "64"}, "no positive whole number as hidden_size"),
    ],
)
def test_a_cache_that_is_not_understood_is_not_guessed(tmp_path, config, cause):
    configure(tmp_path, **{"model_type": "new", "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64})
    configure(tmp_path, **config)
    with pytest.raises(CannotSize, match=cause):
        layer_caches(read(tmp_path), FLOAT32)


@pytest.mark.parametrize("name", ["qwen", "nvidia"])
def test_quantised_weights_are_sized_by_their_files_or_their_index_or_else_their_config(tmp_path, name):
    folder = Path(fp8_checkpoint(tmp_path, LAYOUTS[name], **QWEN3_MOE)[0])
    path = folder / "model.safetensors"
    stored_bytes = sum(tensor.nbytes for tensor in load_file(path).values())
    assert weight_size(read(folder), 4, False) == (path.stat().st_size, "the sizes of its files")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert weight_size(read(folder), 4, False) == (pytest.approx(stored_bytes, rel=0.02), "config.json")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": stored_bytes}}))
    assert weight_size(read(folder), 4, False) == (stored_bytes, "model.safetensors.index.json")


def test_an_unknown_architecture_in_float32_takes_half_its_files_in_16_bits(tmp_path):
    configure(save_model(tmp_path), model_type="new", architectures=["NewForCausalLM"])
    assert weight_size(read(tmp_path), 2, False).size_bytes == (tmp_path / "model.safetensors").stat().st_size // 2


def test_neither_the_models_code_nor_a_kernel_that_it_names_is_loaded(tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit")
    auto_map = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Own")
    configure(tmp_path, model_type="mixtral", num_hidden_layers=1)
    expected = weight_size(read(tmp_path), 2, False)
    configure(tmp_path, auto_map=auto_map, attn_implementation="org/kernel", experts_implementation="org/kernel")
    assert weight_size(read(tmp_path), 2, False) == expected

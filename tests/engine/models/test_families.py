"""Each dense architecture against transformers, and what the fingerprint takes from it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from specfleet_api.settings import StartupError
from specfleet_engine.models.hf_config import read_config
from tests.support.costs import assume_costs
from tests.support.engine import LOOP, PLAIN, adaptive, ask, build, fixed, oracle_greedy, oracle_logits, solo
from tests.support.kernels import BACKENDS, LLAMA3, Rig, error, some_tokens
from tests.support.tiny_models import (
    GEMMA3,
    GPT_OSS,
    MISTRAL,
    MIXTRAL,
    OLMO2,
    PHI3,
    QWEN2,
    QWEN3_MOE,
    SMOLLM3,
    YARN,
    save_model,
    window,
)

FAMILIES = {
    "llama 3": {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": MISTRAL,
    "mistral without a window": MISTRAL | {"sliding_window": None, "head_dim": 32},
    "mixtral with a window": MIXTRAL | {"sliding_window": 40},
    "qwen2": QWEN2 | {"tie_word_embeddings": True},
    "qwen2 with a window": QWEN2 | window(7) | {"num_key_value_heads": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "qwen3 with yarn, half sliding": {"model_type": "qwen3", "head_dim": 16, "rope_parameters": YARN} | window(21, 1),
    "llama with biases": {"attention_bias": True},
    "gemma 3": GEMMA3,
    "gpt-oss": GPT_OSS,
    "phi-3": PHI3 | {"hidden_size": 192, "sliding_window": 21},
    "phi-4-mini": PHI3 | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    "smollm3": SMOLLM3,
    "olmo 2": OLMO2,
}


@pytest.fixture(scope="module", params=FAMILIES)
def files(request, tmp_path_factory):
    """The same model twice: in a single file, and in shards."""
    root = tmp_path_factory.mktemp("family")
    family = FAMILIES[request.param] | {"initializer_range": 0.125}
    return save_model(root / "single", **family), save_model(root / "sharded", shard_size="50KB", **family)


def configured(folder, **fields):
    """Reads a config.json that has only these fields, since published files leave many out."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps(sizes | {"max_position_embeddings": 8192} | fields))
    return read_config(folder)


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_match_transformers_from_one_file_or_several(files, backend):
    assert [len(list(Path(model).glob("*.safetensors"))) > 1 for model in files] == [False, True]
    tokens = some_tokens(150)
    expected = oracle_logits(files[0], tokens)
    for rig in (Rig(model, backend) for model in files):
        chunks = [rig.logits(rig.line(tokens[start:end], start)) for start, end in ((0, 113), (113, 114), (114, 150))]
        assert error(torch.cat(chunks), expected) < 1e-5
    # Rounding tips a router for a few tokens, so the typical row is judged.
    for rig in (Rig(files[0], backend, torch.bfloat16), Rig(files[0], backend, int8=True)):
        assert ((rig.logits(rig.line(tokens)) - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.08


def test_speculation_and_the_prefix_cache_give_the_tokens_of_transformers(files):
    """The model drafts for itself, so any miss is a fault in the draft's pass."""
    engine = assume_costs(build(*files, kv_size="4Mi", max_tokens=48, draft_quantization="none"))
    request = ask(LOOP[:70], max_tokens=30)
    expected = oracle_greedy(files[0], engine.tokenizer.encode(request.prompt), 30)
    assert [solo(engine, [request], policy)[0].tokens for policy in (fixed(12), adaptive(), PLAIN)] == [expected] * 3
    assert engine.stats.hits == engine.stats.trials > 20
    assert engine.stats.prefix_hits >= 2 * 64


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model_type": "llama", "sliding_window": 100}, None),
        ({"model_type": "mistral"}, 4096),
        (MISTRAL | {"sliding_window": 8192}, None),
        (MISTRAL | {"layer_types": ["full_attention"] * 2}, None),
        (QWEN2 | {"sliding_window": 100, "max_window_layers": 0, "attention_bias": True}, None),
        (QWEN2 | window(100, full_layers=2), None),
        ({"model_type": "qwen3"} | window(100), 100),
        (QWEN3_MOE | window(100, full_layers=1), 100),
    ],
)
def test_a_window_is_read_as_transformers_reads_it(tmp_path, fields, expected):
    config = configured(tmp_path, **fields)
    assert (config.window, config.max_positions) == (expected, 8192)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (MISTRAL | {"layer_types": ["full_attention", "chunked_attention"]}, "'chunked_attention'.*runtime: vLLM"),
        (GEMMA3 | {"final_logit_softcapping": 30.0}, "final_logit_softcapping.*runtime: vLLM"),
        (GPT_OSS | {"swiglu_limit": 0.0}, "swiglu_limit of 0.0$"),
        ({"model_type": "llama", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'.*runtime: vLLM"),
        (MISTRAL | {"sliding_window": -1}, "window must be at least 1"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        ({"model_type": ["llama"]}, r"model_type = \['llama'\]"),
        ({"model_type": "gemma2"}, "only gemma3, .*, smollm3 are supported. `runtime: vLLM` may serve it"),
    ],
)
def test_what_cannot_be_served_is_refused(tmp_path, fields, message):
    with pytest.raises(StartupError, match=message):
        configured(tmp_path, **fields)


def test_a_window_or_a_bias_changes_the_fingerprint(tmp_path):
    """The three Mistrals have the same weights."""
    families = [MISTRAL, MISTRAL | {"sliding_window": 22}, MISTRAL | {"sliding_window": None}, QWEN2]
    models = [save_model(tmp_path / str(index), **family) for index, family in enumerate(families)]
    weights = load_file(path := Path(models[-1], "model.safetensors"))
    fingerprints = {build(model, kv_size="1Mi", max_tokens=16).info.fingerprint for model in models}
    weights["model.layers.1.self_attn.v_proj.bias"] += 1
    save_file(weights, path, {"format": "pt"})
    assert len(fingerprints | {build(models[-1], kv_size="1Mi", max_tokens=16).info.fingerprint}) == 5


@pytest.mark.parametrize(
    ("fields", "positions", "experts"),
    [
        ({"model_type": "llama"}, 8192, None),
        (MIXTRAL, 8192, "count=4, chosen=2, intermediate=96, normalised=True, layers=(0, 1)"),
        (MIXTRAL | {"sliding_window": 100}, 100, "count=4, chosen=2, intermediate=96, normalised=True, layers=(0, 1)"),
    ],
)
def test_the_fingerprint_takes_the_text_that_earlier_releases_took(tmp_path, fields, positions, experts):
    fixed_fields = {"vocab_size": 9, "intermediate_size": 96, "head_dim": 2, "rms_norm_eps": 0.5}
    text = (
        "ModelConfig(vocabulary=9, hidden=64, intermediate=96, layers=2, heads=4, kv_heads=2, head_dim=2, epsilon=0.5,"
        f" max_positions={positions}, tied=False, dtype=torch.float32, frequencies=(1.0,), end_tokens=())"
    )
    expected = f"({text}, Experts({experts}))" if experts else text
    assert repr(configured(tmp_path, **fields | fixed_fields).identity) == expected

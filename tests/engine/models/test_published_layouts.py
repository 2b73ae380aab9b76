"""What published checkpoints have beyond their forward pass: a vision tower, MXFP4 and long contexts."""

import gc
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from specfleet_api.settings import DraftChoice, StartupError
from specfleet_engine.models.hf_config import read_config
from tests.support.checkpoints import checkpoint, configure, distance
from tests.support.costs import assume_costs
from tests.support.engine import PLAIN, adaptive, ask, build, oracle, oracle_greedy, oracle_logits, run
from tests.support.kernels import BACKENDS, Rig, error, full_only, some_tokens
from tests.support.mxfp4 import mxfp4_checkpoint
from tests.support.swaps import change, idle_swap
from tests.support.tiny_models import GEMMA3, GPT_OSS, OLMO2, PHI3, QWEN2, YARN, save_model, save_tokenizer

SMALL = {"kv_size": "8Mi", "max_tokens": 64}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5]}
LONG_ROPE |= {"long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0], "partial_rotary_factor": 0.75}


def greedy(engine, prompt, count):
    return run(engine, [ask(tuple(prompt), max_tokens=count)], adaptive())[0].tokens


def test_gemma_3_is_read_from_its_multimodal_checkpoint(tmp_path):
    text = json.loads(Path(save_model(tmp_path / "text", **GEMMA3), "config.json").read_text())
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(
        AutoModelForCausalLM.from_pretrained(tmp_path / "text").model.state_dict()
    )
    model.save_pretrained(tmp_path / "both")
    save_tokenizer(tmp_path / "both")
    prompt = some_tokens(30)
    expected = oracle_greedy(str(tmp_path / "text"), prompt, 10)
    assert greedy(build(str(tmp_path / "both"), **SMALL), prompt, 10) == expected


def test_gemma_3_never_runs_in_float16(tmp_path):
    model = save_model(tmp_path, **GEMMA3)
    with pytest.raises(StartupError, match="overflow float16; use bfloat16"):
        build(model, dtype="float16", **SMALL)


def test_a_swap_to_gemma_3_in_float16_is_refused_before_its_weights_are_needed(tiny, tmp_path):
    model = save_model(tmp_path, **GEMMA3)
    (tmp_path / "model.safetensors").unlink()
    with idle_swap(build(tiny.target, tiny.draft, dtype="float16", **SMALL)) as swap:
        assert "overflow float16" in change(swap, DraftChoice(model))


@pytest.mark.parametrize(
    ("model_type", "named", "taken"),
    [
        ("llama", None, torch.float32),
        ("llama", "float16", torch.float16),
        ("gemma3_text", None, torch.bfloat16),
        ("gemma3_text", "float16", torch.bfloat16),
        ("gemma3_text", "float32", torch.float32),
        ("gpt_oss", None, torch.bfloat16),
    ],
)
def test_the_dtype_is_that_of_config_json_if_the_family_can_run_in_it(tmp_path, model_type, named, taken):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "dtype": named}))
    assert read_config(tmp_path).dtype == taken


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    return mxfp4_checkpoint(tmp_path_factory.mktemp("gpt-oss"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_gpt_oss_is_read_in_mxfp4(mxfp4, backend):
    """The cpu back end rounds the inputs of quantised matrices, which tips a router for a few tokens."""
    tokens = some_tokens(40)
    rig = Rig(mxfp4[0], backend)
    errors = sorted(map(error, rig.logits(rig.line(tokens)), oracle_logits(mxfp4[1], tokens)))
    assert errors[-1] < 1e-4 if backend == "reference" else errors[20] < 0.03


def test_long_rope_takes_its_factors_from_the_maximum_length(tmp_path):
    """transformers takes the long ones once a sequence has more than the original 64 tokens."""
    model = save_model(tmp_path, **PHI3, original_max_position_embeddings=64, rope_parameters=LONG_ROPE)
    short = assume_costs(build(model, model, **SMALL))
    long = assume_costs(build(model, model, max_model_len=200, draft_quantization="none", **SMALL))
    assert short.info.max_model_len == 64 and short.info.fingerprint != long.info.fingerprint
    assert greedy(short, some_tokens(40), 20) == oracle_greedy(model, some_tokens(40), 20)
    assert greedy(long, some_tokens(80), 20) == oracle_greedy(model, some_tokens(80), 20)
    assert long.stats.hits == long.stats.trials > 0
    with pytest.raises(StartupError, match="is 2049, but the model has 2048"):
        build(model, max_model_len=2049, **SMALL)


@pytest.mark.parametrize("family", [{}, QWEN2], ids=["llama", "qwen2"])
def test_only_phi_3_heeds_a_partial_rotary_factor(tmp_path, family):
    model = save_model(tmp_path, **family, partial_rotary_factor=0.5)
    rig = Rig(model, "reference")
    tokens = some_tokens(20)
    assert error(rig.logits(rig.line(tokens)), oracle_logits(model, tokens)) < 1e-4


def test_a_multimodal_config_without_its_text_model_is_refused(tmp_path):
    """transformers would ignore every field, and describe a model of its default size."""
    configure(save_model(tmp_path, **GEMMA3), model_type="gemma3")
    with pytest.raises(StartupError, match="has no text_config"):
        read_config(tmp_path)


@pytest.mark.parametrize("case", ["awq", "gptq-4-ordered-ragged", "packed-4", "nf4-double"])
@pytest.mark.parametrize("family", [PHI3, GEMMA3 | {"head_dim": 16}], ids=["phi-3", "gemma 3"])
def test_a_quantised_checkpoint_gives_the_logits_of_its_values(tmp_path, family, case):
    assert distance(*checkpoint(tmp_path, case, {"qkv_proj": "up"}, **family)) < 1e-3


def test_yarn_lengthens_the_context_by_its_factor(tmp_path):
    save_model(tmp_path, max_position_embeddings=80, rope_parameters=YARN | {"factor": 4.0})
    assert read_config(tmp_path).max_positions == 256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranks"),
    [(GPT_OSS, 2), full_only(OLMO2, 2), full_only(OLMO2, 4), full_only(GEMMA3, 2), full_only(PHI3, 4)],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else value,
)
def test_several_ranks_give_the_tokens_of_transformers(tmp_path, family, ranks):
    model = save_model(tmp_path, **family | {"head_dim": 32})
    engine = assume_costs(build(model, model, tensor_parallel=ranks, backend="cpu", **SMALL))
    assert greedy(engine, some_tokens(30), 20) == oracle_greedy(model, some_tokens(30), 20)
    assert engine.stats.accepted_tokens > 5


@pytest.mark.full
@pytest.mark.large
@pytest.mark.parametrize("model", ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_a_published_checkpoint_gives_the_tokens_of_transformers(model):
    """No two models are in memory at once. The prompt repeats itself, so that lookup drafts."""
    text = "The quick brown fox jumps over the lazy dog near the old stone bridge.\nOnce more: The quick brown fox"
    engine = assume_costs(build(model, max_model_len=256, max_tokens=64, kv_size="128Mi"))
    prompt = engine.tokenizer.encode(text)
    replies = [run(engine, [ask(tuple(prompt), max_tokens=24)], policy)[0].tokens for policy in (PLAIN, adaptive())]
    assert engine.stats.accepted_tokens and engine.stats.prefix_hits
    del engine
    gc.collect()
    expected = oracle_greedy(model, prompt, 24)
    oracle.cache_clear()
    gc.collect()
    assert replies == [expected] * 2

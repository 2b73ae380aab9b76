"""Plans for the families beyond Llama's, against the published models' sizes and what an engine loads."""

from pathlib import Path

import pytest

from specfleet_api.generation import Request, Sampling
from specfleet_engine.core.build import load_engine
from specfleet_engine.loader.rank import load_rank
from tests.support.checkpoints import configure
from tests.support.mxfp4 import MXFP4
from tests.support.plan import settings_of
from tests.support.tiny_models import save_model

H100 = "--gpu=H100"
GEMMA_TEXT = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32, "quantization_config": MXFP4}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
PHI = {"model_type": "phi3", "max_position_embeddings": 131072, "rope_scaling": LONG_ROPE}


def spec_of(config, **target):
    Path("model").mkdir(exist_ok=True)
    configure("model", dtype="bfloat16", **config)
    return {"target": {"model": "model"} | target}


@pytest.mark.parametrize(
    ("config", "gigabytes"),
    [
        ({"model_type": "gemma3", "text_config": GEMMA_TEXT}, 2 * (3.88 + 0.671)),  # The tied head is a copy.
        (GPT_OSS, 19.11 * 4.5 / 8 + 2 * 1.80),
        (PHI, 2 * 3.82),
    ],
    ids=["gemma-3-4b", "gpt-oss-20b", "phi-3-mini"],
)
def test_the_weights_are_those_of_the_published_parameter_counts(plan, config, gigabytes):
    predicted = plan(spec_of(config), H100)
    assert predicted["runtime"] == "Specfleet" and predicted["fits"]
    assert predicted["engine"]["memory"]["weight_bytes"] == pytest.approx(gigabytes * 1e9, rel=0.005)


@pytest.mark.parametrize("runtime", ["Specfleet", "vLLM"])
def test_longrope_keeps_its_original_length_unless_more_is_asked_for(plan, runtime):
    plans = [plan(spec_of(PHI, **target) | {"runtime": runtime}, H100) for target in ({}, {"maxModelLen": 65536})]
    assert [each["sequences"][-1]["tokens"] for each in plans] == [4096, 65536]


@pytest.fixture
def windowed(tmp_path):
    """A spec whose target has a short window in two of its three layers."""
    layers = {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    model = save_model(tmp_path / "gemma", model_type="gemma3_text", head_dim=16, sliding_window=32, **layers)
    return {"device": "cpu", "target": {"model": model}, "kvCache": {"size": "1Mi"}, "batching": {"maxTokens": 32}}


@pytest.mark.parametrize("target", [{}, {"adapters": [], "maxAdapterRank": 8}], ids=["alone", "adapters"])
def test_weights_and_pages_are_those_that_an_engine_loads(plan, windowed, target):
    windowed["target"] |= target
    memory = plan(windowed)["engine"]["memory"]
    loaded = load_rank(settings_of(windowed))
    assert memory["weight_bytes"] == loaded.weight_bytes
    assert tuple(memory["budget"].values()) == loaded.models_and_caches[0][1].memory.shape


def test_an_engine_runs_the_sequences_that_are_predicted_to_fit_only_by_their_windows(plan, windowed):
    predicted = plan(windowed, "--context=600")
    count = predicted["sequences"][0]["plain"]
    assert count >= 2 * ((1 << 20) // (600 * predicted["engine"]["memory"]["token_bytes"][0]))
    engine = load_engine(settings_of(windowed))
    for index in range(count):
        prompt = chr(65 + index) * 400
        engine.add(engine.prepare(Request(str(index), prompt, Sampling(max_tokens=200, ignore_eos=True))))
    most = 0
    while engine.busy:
        engine.step()
        most = max(most, len(engine.scheduler.running))
    assert most == count and not engine.stats.preemptions


def test_a_window_spares_a_step_the_keys_behind_it(plan):
    def step_s(window, context):
        spec = spec_of({"model_type": "mistral", "sliding_window": window})
        return 1 / plan(spec, H100, "--load=8", f"--context={context}")["loads"][0]["plain_tokens_per_s"]

    assert step_s(1024, 32768) == pytest.approx(step_s(None, 1024)) and step_s(None, 32768) > 2 * step_s(None, 1024)


@pytest.mark.parametrize("role", ["target", "draft"])
def test_gemma_3_in_float16_is_refused_as_an_engine_would(run, role):
    Path("gemma").mkdir()
    configure("gemma", model_type="gemma3_text")
    spec = {"target": {"model": "8b"}} | {role: {"model": "gemma"}}
    spec["target"]["dtype"] = "float16"
    result = run(spec, H100)
    assert result.exit_code == 1 and "overflow float16" in " ".join(result.output.split())

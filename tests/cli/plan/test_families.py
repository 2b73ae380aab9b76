"""The weights that a plan predicts for each newer family, against those of the published models."""

from pathlib import Path

import pytest

from tests.support.checkpoints import configure
from tests.support.mxfp4 import MXFP4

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

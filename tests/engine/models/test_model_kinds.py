"""Checkpoints that have a supported `model_type`, but are no plain models that generate text."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from specfleet_api.settings import StartupError
from specfleet_cli.main import app
from specfleet_engine.models.hf_config import read_config
from tests.support.checkpoints import configure
from tests.support.engine import build
from tests.support.hub import MODEL, Hub
from tests.support.plan import resource
from tests.support.server import ENV

POOLING = [{"type": "sentence_transformers.models.Transformer"}, {"type": "sentence_transformers.models.Pooling"}]
INT4 = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "W4A16_AWQ", "kv_cache_quant_algo": None}}
CHATGLM = {"model_type": "chatglm", "architectures": ["ChatGLMModel"], "auto_map": {"AutoModelForCausalLM": "glm.Lm"}}
DFLASH2 = {"architectures": ["DFlash2DraftModel"], "block_size": 16, "dflash_config": {"target_layer_ids": [0, 1]}}


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny.target, tmp_path / "model"))


def change(folder, name, data):
    if name == "config.json":
        configure(folder, **data)
    else:
        (folder / name).write_text(json.dumps(data))


def plan(target, draft=None):
    spec = {"target": {"model": target}, "draft": {"model": draft} if draft else None}
    return CliRunner().invoke(app, ["plan", "-f", "-", "--gpu=L4", "--json"], input=yaml.safe_dump(resource(spec)))


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("hf_quant_config.json", INT4, "Model Optimizer's 'W4A16_AWQ'"),
        ("hf_quant_config.json", {"quant_algo": "NVFP4"}, "Model Optimizer's 'NVFP4'"),
        ("hf_quant_config.json", {"quantization": []}, "must name the format"),
        ("config.json", {"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ("config.json", DFLASH2, "'DFlash2DraftModel'"),
        ("config.json", DFLASH2 | {"draft_vocab_size": 64}, "'DFlash2DraftModel'"),
        ("config.json", {"speculators_model_type": "dspark"}, "'DSpark'"),
        ("config.json", {"architectures": ["LlamaForCausalLMEagle"]}, "EAGLE-1"),
        ("config.json", {"architectures": ["LlamaModel"]}, "an embedding model (LlamaModel)"),
        ("config.json", {"architectures": ["LlamaForSequenceClassification"]}, "a reward model or classifier"),
        ("config.json", {"architectures": ["Qwen2ForProcessRewardModel"]}, "a reward model or classifier"),
        ("modules.json", POOLING, "an embedding model of sentence-transformers"),
        ("modules.json", {"a": 1}, "must list modules"),
    ],
)
def test_plan_and_the_engine_refuse_it_by_name_as_a_target_and_as_a_draft(tiny, folder, name, data, words):
    change(folder, name, data)
    (folder / "model.safetensors").unlink()
    for models in ([str(folder)], [tiny.target, str(folder)]):
        with pytest.raises(StartupError) as failure:
            build(*models)
        assert words in str(failure.value) and name in str(failure.value)
        result = plan(*models)
        assert result.exit_code == 1 and words in " ".join(result.output.split())


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}),
        ("config.json", {"architectures": ["LLaMAForCausalLM"]}),
        ("config.json", {"architectures": None}),
    ],
)
def test_plain_weights_are_still_read(tiny, folder, name, data):
    change(folder, name, data)
    assert read_config(folder) == read_config(Path(tiny.target))


def test_a_generator_with_a_class_of_its_own_is_not_taken_for_an_embedding_model(folder):
    configure(folder, **CHATGLM)
    with pytest.raises(StartupError, match=r"'chatglm'.*`runtime: vLLM` may serve it"):
        read_config(folder)
    configure(folder, model_type="llama")
    with pytest.raises(StartupError, match="an embedding model"):
        read_config(folder)


def test_plan_predicts_the_same_for_a_head_that_is_wrongly_called_tied_and_beside_a_stale_index(tiny, folder):
    configure(folder, tie_word_embeddings=True)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    assert plan(str(folder)).stdout.replace(str(folder), tiny.target) == plan(tiny.target).stdout != ""


@pytest.mark.full
@pytest.mark.parametrize(
    ("role", "name", "data"),
    [("target", "hf_quant_config.json", INT4), ("target", "modules.json", POOLING), ("draft", "config.json", DFLASH2)],
)
def test_on_the_hub_it_is_refused_before_any_weights_are_downloaded(tiny, folder, tmp_path, role, name, data):
    change(folder, name, data)
    models = [MODEL] if role == "target" else [tiny.target, f"--draft={MODEL}"]
    command = [sys.executable, "-m", "specfleet_cli", "serve", "--host=127.0.0.1", "--port=0", "--grpc-port=0", *models]
    with Hub(folder) as hub:
        hub.flowing.set()
        done = subprocess.run(command, env=ENV | hub.environment(tmp_path / "hub"), capture_output=True, text=True)
    assert done.returncode == 78 and name in done.stderr.splitlines()[-1]
    assert set(hub.sent) == {"config.json", name}

"""What the engine cannot load is refused before the stand-in hub is asked for any weights."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import configure
from tests.support.fp8 import nvidia
from tests.support.hub import MODEL, WEIGHTS, Hub, read_files
from tests.support.server import ENV

pytestmark = pytest.mark.slow

HINT = "`runtime: vLLM` may serve it"
GEMMA = {"model_type": "gemma3_text", "rope_parameters": None}
FP8 = {"quantization_config": {"quant_method": "fp8"}}
OPENER = """
import json, sys
from specfleet_api.settings import EngineSettings, StartupError
from specfleet_engine.loader.opened_models import open_models
for line in sys.stdin:
    try:
        open_models(EngineSettings(device="cpu", **json.loads(line)), False, None, None)
        print(json.dumps(None), flush=True)
    except StartupError as error:
        print(json.dumps(str(error)), flush=True)
"""
"""The hub client reads its environment when it is imported, so one other process serves all the cases."""


@pytest.fixture(scope="module")
def open_from_hub(tiny, tmp_path_factory):
    """A function that publishes a folder and opens it. It returns the refusal, and the files that were asked for."""
    commits = (f"{number:040x}" for number in itertools.count())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Hub(tiny.target) as hub:
        hub.flowing.set()
        env = ENV | hub.environment(tmp_path_factory.mktemp("hub"))
        with subprocess.Popen([sys.executable, "-c", OPENER], env=env, **pipes) as opener:

            def publish_and_open(folder, **settings):
                hub.files = read_files(folder)
                hub.announced = hub.commit = next(commits)
                hub.asked.clear()
                hub.sent.clear()
                print(json.dumps({"model": MODEL} | settings), file=opener.stdin, flush=True)
                return json.loads(opener.stdout.readline()), {*hub.asked, *hub.sent}

            yield publish_and_open


@pytest.fixture
def folder(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny.target, tmp_path / "model"))
    (folder / WEIGHTS).write_bytes(tmp_path.name.encode())  # No cache has these.
    return folder


@pytest.mark.parametrize("role", ["target", "draft"])
@pytest.mark.parametrize(
    ("changes", "cause", "may_serve"),
    [
        ({"model_type": "deepseek_v3"}, "deepseek_v3", True),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic", True),
        ({"hidden_act": "relu2"}, "relu2", True),
        ({"quantization_config": {"quant_method": "quark"}}, "quark", True),
        ({"quantization_config": nvidia("NVFP4")}, "NVFP4", True),
        ({"quantization_config": {"quant_method": "awq", "group_size": 0}}, "group_size is 0", False),
        ({"quantization": {"bits": 4}}, "MLX", False),
        ({"num_key_value_heads": 3}, "must divide", False),
        ({"model_type": None}, "model_type", False),
    ],
)
def test_a_config_is_refused_before_either_model_is_downloaded(
    open_from_hub, tiny, folder, role, changes, cause, may_serve
):
    configure(folder, **changes)
    settings = {"model": tiny.target, "draft": MODEL} if role == "draft" else {}
    message, requested = open_from_hub(folder, **settings)
    assert cause in message and (HINT in message) == may_serve
    assert requested == {"config.json"}


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [
        ({}, {"tensor_parallel": 3}, "does not divide"),
        ({}, {"max_model_len": 4096}, "the model has 2048"),
        (FP8, {"quantization": "int4"}, "quantised already"),
        (GEMMA, {"dtype": "float16"}, "overflow float16"),
        ({"hidden_size": 40}, {"backend": "cpu"}, "multiples of 32"),
        ({"intermediate_size": 1 << 20, "hidden_size": 1 << 20, "head_dim": 16}, {}, "the weights alone need"),
    ],
)
def test_so_are_settings_that_do_not_suit_the_model(open_from_hub, folder, changes, settings, cause):
    configure(folder, **changes)
    message, requested = open_from_hub(folder, **settings)
    assert cause in message and HINT not in message and WEIGHTS not in requested


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [(FP8, {"draft_quantization": "int4"}, "quantised already"), (GEMMA, {"dtype": "float16"}, "overflow float16")],
)
def test_so_are_settings_that_do_not_suit_the_draft(open_from_hub, tiny, folder, changes, settings, cause):
    configure(folder, **changes)
    message, requested = open_from_hub(folder, model=tiny.target, draft=MODEL, **settings)
    assert cause in message and requested == {"config.json"}


@pytest.mark.parametrize(
    ("renamed", "cause", "may_serve"),
    [
        ({WEIGHTS: "pytorch_model.bin"}, "is a pickle", False),
        ({"tokenizer.json": "tiktoken.model"}, "tokenizer.json", False),
        ({WEIGHTS: "consolidated.safetensors", "config.json": "params.json"}, "Mistral's own format", True),
    ],
)
def test_so_is_a_repository_that_lacks_a_file(open_from_hub, folder, renamed, cause, may_serve):
    for name, new_name in renamed.items():
        (folder / name).rename(folder / new_name)
    message, requested = open_from_hub(folder)
    assert cause in message and (HINT in message) == may_serve
    assert not any(name.endswith((".safetensors", ".bin")) for name in requested)


def test_a_wrong_name_is_not_left_to_vllm(open_from_hub, folder):
    message, _ = open_from_hub(folder, model="org/typo")
    assert "check the name" in message and HINT not in message


@pytest.mark.parametrize("name", [WEIGHTS, "model-00000-of-00000.safetensors"])
def test_the_copies_that_gpt_oss_has_for_other_runtimes_stay_on_the_hub(open_from_hub, tiny, folder, name):
    (folder / WEIGHTS).unlink()
    shutil.copy(Path(tiny.target, WEIGHTS), folder / name)
    wanted = set(read_files(folder))
    for copy in ("original/model.safetensors", "original/config.json", "metal/model.bin"):
        (folder / copy).parent.mkdir(exist_ok=True)
        (folder / copy).write_text(copy)
    message, requested = open_from_hub(folder)
    assert message is None and requested <= wanted

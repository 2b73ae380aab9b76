"""LiteLLM against a gateway. It has an environment of its own, and runs with the servers where there is only loopback.

So this file is also the program in that namespace: `python -m ... FOLDER LITELLM_PYTHON`.
"""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from specfleet_cli.third_party import namespace
from specfleet_cli.third_party.cache import once, run
from tests.support.gateway import engines, gateway
from tests.support.paths import ROOT
from tests.support.scripted_model import ANSWER, CITIES, save_scripted_model

pytestmark = pytest.mark.full

VERSION = "1.115.1"
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
APIS = pytest.mark.parametrize("api", ["chat", "responses", "messages"])


def install(folder):
    venv.create(folder, with_pip=True, symlinks=True)
    run(folder / "bin/pip", "install", "--quiet", f"litellm=={VERSION}")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    python = once(f"litellm-{VERSION}", install) / "bin/python"
    command = namespace.isolated([sys.executable, "-m", __name__, tmp_path_factory.mktemp("litellm"), python])
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@APIS
@pytest.mark.parametrize("way", ["whole", "streamed"])
def test_a_tool_loop_ends_with_the_answer(seen, api, way):
    assert seen[api][way] == {"cities": CITIES, "answer": ANSWER}


@APIS
def test_a_prompt_past_the_context_falls_back_to_a_longer_one(seen, api):
    assert seen[api]["fallback"] == ANSWER


def drive(folder, python):
    assert namespace.is_isolated()
    model = save_scripted_model(folder / "model")
    with (
        engines(folder, 1, model) as (long,),
        engines(folder, 1, model, "--max-model-len=128") as (short,),
        gateway(folder, [short.wait_ready()], "--alias=scripted") as short_front,
        gateway(folder, [long.wait_ready()], "--alias=scripted") as long_front,
    ):
        command = [python, "-P", ROOT / "tests/support/litellm_client.py", long_front.url, short_front.url]
        subprocess.run(command, check=True, env=os.environ | OFFLINE)


if __name__ == "__main__":
    drive(*map(Path, sys.argv[1:]))

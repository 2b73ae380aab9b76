"""The launcher on real vLLM: who may call its routes, cache scopes, the drain, and the last line of a failed start."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from specfleet_api.settings import EXIT_CANNOT_START
from tests.plugin.server_checks import FLAGS, check_cache_scope, check_drain, check_policy, check_routes, serving
from tests.support import vllm
from tests.support.tiny_models import save_model

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.vllm]


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model", head_dim=32)


def command(*arguments):
    return [vllm.python(), "-m", "specfleet_vllm", *arguments]


def test_routes_are_guarded_and_a_drain_cuts_nothing(model, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text("served-model-name: chat\n")
    draft = [f"--speculative-config.model={model}", "--speculative-config.num_speculative_tokens=4"]
    arguments = command(model, "--config", config, "--require-api-key", *FLAGS, *draft)
    with serving(arguments, vllm.variables(), tmp_path / "log") as (client, server):
        check_routes(client)
        check_policy(client)
        check_cache_scope(client)
        check_drain(client, server, tokens=400)
        assert server.wait() == 0


def cause_of_failure(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    ended = subprocess.run(command(*arguments), env=vllm.variables(), text=True, **pipes)
    print(ended.stdout)
    assert ended.returncode == EXIT_CANNOT_START
    return ended.stdout.splitlines()[-1]


def test_a_bad_flag_is_named(model):
    assert re.fullmatch(
        "error: vLLM refuses its flags: .*--max-num-seqs.*", cause_of_failure(model, "--max-num-seqs=x")
    )


def test_weights_that_the_engines_process_cannot_load_are_named(model):
    os.truncate(Path(model, "model.safetensors"), 100)
    assert re.fullmatch("error: vLLM failed: .*header.*", cause_of_failure(model, *FLAGS))


def test_too_little_memory_is_named(model):
    assert cause_of_failure(model, *FLAGS, f"--kv-cache-memory-bytes={10**14}").startswith("error: too little memory: ")

"""The launcher on the newest official vLLM wheel, with the stand-ins of `gpu_stand_ins.py` for the GPU.

The server has a network namespace of its own, and is reached through a Unix socket.
"""

import json
import os
import re
import signal
from pathlib import Path

import httpx
import pytest
from transformers import AutoTokenizer

from specfleet_cli.third_party import namespace, vllm_cpu
from specfleet_vllm.failures import EXIT_CRASH
from tests.plugin import official_vllm
from tests.plugin.server_checks import (
    FLAGS,
    KEY,
    LORA_FLAGS,
    TOKEN,
    check_adapters,
    check_cache_scope,
    check_capture,
    check_drain,
    check_policy,
    check_routes,
    check_savings,
    check_tenants,
    save_adapters,
    serving,
)
from tests.plugin.test_contract import AS_GPU
from tests.support.paths import ROOT
from tests.support.tiny_models import save_model

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.xdist_group("vllm-contract")]

SMALL = ["--block-size=32", "--max-model-len=512", "--max-num-batched-tokens=512", "--max-num-seqs=8"]
NO_KERNELS = ['--compilation-config={"custom_ops": ["none"]}', '--kernel-config={"enable_jit_warmup": false}']
REQUEST = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True, "temperature": 0}


def serving_official(folder, *flags, **more_variables):
    model = save_model(folder / "model", head_dim=32)
    draft = json.dumps({"model": str(model), "num_speculative_tokens": 4})
    # Each of vLLM's processes calls the entry points of this group.
    package = folder / "gpu_stand_ins-0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: gpu_stand_ins\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[vllm.general_plugins]\ngpu = gpu_stand_ins:install\n")

    environment = vllm_cpu.install()
    search_path = [official_vllm.install(), ROOT / "plugin", Path(__file__).parent, folder]
    variables = vllm_cpu.variables(environment) | AS_GPU | more_variables
    variables["PYTHONPATH"] = os.pathsep.join(map(str, search_path))
    socket = str(folder / "http")
    arguments = [model, f"--uds={socket}", "--served-model-name=chat", f"--speculative-config={draft}"]
    command = [environment / "bin/python", "-m", "specfleet_vllm", *arguments, *FLAGS, *SMALL, *NO_KERNELS, *flags]
    command = namespace.isolated(["env", *map("=".join, variables.items()), *command])
    return serving(command, os.environ, folder / "log", httpx.HTTPTransport(uds=socket))


def test_routes_are_guarded_and_a_drain_cuts_nothing(tmp_path):
    with serving_official(tmp_path, f"--capture={tmp_path}/store") as (client, server):
        check_routes(client)
        check_policy(client)
        check_savings(client)
        check_cache_scope(client)
        check_tenants(client)
        assert client.post("/v1/completions", headers=KEY, json=REQUEST).is_success
        assert re.search(r"^specfleet_speculation_hits_total\S* [1-9]", client.get("/metrics").text, re.M)
        check_capture(client, tmp_path / "store", AutoTokenizer.from_pretrained(str(tmp_path / "model")))
        check_drain(client, server, tokens=40)
        assert server.wait() == 0


def test_a_server_whose_k_is_fixed_serves_until_its_engine_hangs(tmp_path):
    own_scheduler = "--scheduler-cls=vllm.v1.core.sched.async_scheduler.AsyncScheduler"
    with serving_official(tmp_path, own_scheduler, VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="20") as (client, server):
        assert client.post("/v1/completions", headers=KEY, json=REQUEST).is_success
        assert re.search('plugin_info{live="false".*--scheduler-cls', client.get("/metrics").text)
        assert client.put("/specfleet/policy", headers=TOKEN, json={"mode": "fixed", "k": 1}).status_code == 409

        [engine] = set(re.findall(r"EngineCore pid=(\d+)", (tmp_path / "log").read_text()))
        os.kill(int(engine), signal.SIGSTOP)
        assert client.post("/v1/completions", headers=KEY, json=REQUEST).is_server_error
        assert server.wait() == EXIT_CRASH
    assert re.fullmatch("error: .*a step has taken over 20 s.*", (tmp_path / "log").read_text().splitlines()[-1])


@pytest.mark.timeout(1200)
def test_adapters_answer_as_peft_does_and_change_while_replies_run(tmp_path):
    model = save_model(tmp_path / "model", head_dim=32)  # The server is given the same one.
    adapters, starting = save_adapters(tmp_path, model)
    with serving_official(tmp_path, *LORA_FLAGS, **starting) as (client, _):
        check_adapters(client, model, adapters)

"""The launcher on real vLLM: who may call its routes, cache scopes, learning, the drain, and failed starts."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from specfleet_api.settings import EXIT_CANNOT_START
from specfleet_store.drafts import CARD, DRAFTS
from tests.plugin.server_checks import (
    FLAGS,
    KEY,
    LORA_FLAGS,
    TOKEN,
    VARIABLES,
    check_a_better_priority_passes_a_full_queue,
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
    stored_samples,
)
from tests.support import vllm
from tests.support.tiny_models import save_model
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.vllm]

LEARNED = "0123456789abcdef/v1"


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
        check_savings(client)
        check_cache_scope(client)
        check_tenants(client)
        check_drain(client, server, tokens=400)
        assert server.wait() == 0


@pytest.fixture
def server_tmp():
    """For a server's `TMPDIR`. `tmp_path` is too long for the sockets that vLLM makes there."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def newest_copy(adapter, server_tmp):
    """The folder into which the server has last copied an adapter."""
    name = "adapter_model.safetensors"
    weights = Path(adapter, name).read_bytes()
    return max(
        path.parent for path in server_tmp.glob(f"specfleet-adapters-*/*/{name}") if path.read_bytes() == weights
    )


@pytest.mark.parametrize("with_draft", [True, False])
def test_adapters_answer_as_peft_does_and_change_while_replies_run(model, tmp_path, server_tmp, with_draft):
    adapters, starting = save_adapters(tmp_path, model)
    draft = json.dumps({"model": str(model), "num_speculative_tokens": 2})
    arguments = command(model, "--served-model-name=chat", *FLAGS, *LORA_FLAGS)
    arguments += [f"--speculative-config={draft}"] * with_draft
    variables = vllm.variables(SPECFLEET_POLICY='{"mode": "fixed", "k": 2}', TMPDIR=str(server_tmp), **starting)
    with serving(arguments, variables, tmp_path / "log") as (client, _):
        check_adapters(client, model, adapters)
        accepted = re.search(r"^vllm:spec_decode_num_accepted_tokens_total\S* [1-9]", client.get("/metrics").text, re.M)
        assert bool(accepted) == with_draft
        if not with_draft:  # It takes a minute.
            dropped, kept = (newest_copy(adapter, server_tmp) for adapter in adapters[:2])
            eventually(lambda: not dropped.exists(), timeout_s=150)
            assert kept.exists() and client.get("/health").is_success


def test_tenants_have_priorities_without_a_draft(model, tmp_path):
    arguments = command(model, "--served-model-name=chat", *FLAGS, "--max-num-seqs=2", "--max-num-queued-reqs=4")
    with serving(arguments, vllm.variables(), tmp_path / "log") as (client, _):
        check_a_better_priority_passes_a_full_queue(client)


@pytest.fixture
def learning(model, tmp_path):
    """The command of a server whose base draft is useless, and whose learned one has the target's weights."""
    base = save_model(tmp_path / "base", seed=1, head_dim=32)
    Path(save_model(tmp_path / "store" / DRAFTS / LEARNED, head_dim=32), CARD).write_text("{}")
    draft = json.dumps({"model": str(base), "revision": "abc", "num_speculative_tokens": 2})
    flags = [f"--capture={tmp_path}/store", f"--learned-draft={LEARNED}", f"--speculative-config={draft}"]
    return command(model, "--served-model-name=chat", *FLAGS, *flags)


def check_that_the_learned_draft_serves(client):
    assert client.put("/specfleet/policy", headers=TOKEN, json={"mode": "fixed", "k": 2}).is_success
    body = {"prompt": "Hello", "max_tokens": 30, "ignore_eos": True, "temperature": 0}
    assert client.post("/v1/completions", headers=KEY, json=body).is_success
    page = client.get("/metrics").text
    counts = dict(re.findall(r"^specfleet_speculation_(hits|trials)_total\S* (.*)", page, re.M))
    assert float(counts["hits"]) > 0.9 * float(counts["trials"])
    assert re.search(f'draft_info{{learned="{LEARNED}",model="[^"]*/base".*revision="abc"', page)


def test_replies_are_captured_and_a_learned_draft_serves(model, learning, tmp_path):
    with serving(learning, vllm.variables(), tmp_path / "log") as (client, server):
        check_that_the_learned_draft_serves(client)
        check_capture(client, tmp_path / "store", AutoTokenizer.from_pretrained(model))
        check_drain(client, server, tokens=200)
        assert server.wait() == 0
    assert len(stored_samples(tmp_path / "store")[-1]["reply"]) == 200


def test_a_learned_draft_serves_on_two_nodes(learning, tmp_path):
    group = ["--tensor-parallel-size=2", "--nnodes=2", "--distributed-executor-backend=mp", "--master-addr=127.0.0.1"]
    variables = vllm.variables(VLLM_ENABLE_V1_MULTIPROCESSING="1", OMP_NUM_THREADS="1")
    worker = subprocess.Popen([*learning, *group, "--headless", "--node-rank=1"], env=variables | VARIABLES)
    try:
        with serving([*learning, *group], variables, tmp_path / "log") as (client, server):
            check_that_the_learned_draft_serves(client)
        assert (server.wait(), worker.wait()) == (0, 0)
    finally:
        worker.terminate()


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

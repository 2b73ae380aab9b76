"""What real vLLM can start on the local cluster, and what the status says when it cannot."""

import json
import shutil
from pathlib import Path

import httpx
import pytest

from specfleet_api import metrics
from tests.e2e.vllm.clients import PROMPTS, REPLY_TOKENS, endpoints, text
from tests.e2e.vllm.models import on_vllm
from tests.e2e.vllm.processes import address, listening_addresses
from tests.support.deployment import Resource, eventually, total

GPT2 = "openai-community/gpt2"
PATIENCE_S = 600
LONG_PROMPT = "Tell me why the sea is salty and the rivers are not. " * 3
"""It fills a block of the prefix cache, which on a CPU holds 128 tokens."""
pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.vllm(GPT2)]


def stall(cluster, namespace, spec):
    """The message of the stall that a spec leads to."""
    stalled = Resource(cluster, namespace, spec).condition("Stalled", timeout=PATIENCE_S)
    print(stalled["message"])
    assert stalled["reason"] == "EngineCannotStart"
    return stalled["message"]


def test_a_model_that_the_bundled_engine_refuses_is_served(cluster, namespace):
    spec = on_vllm(GPT2)
    chat = Resource(cluster, namespace, spec | {"runtime": "Specfleet", "vllm": None})
    assert "gpt2" in chat.condition("Stalled", reason="EngineCannotStart")["message"]
    chat.apply(spec)
    chat.condition("Ready", timeout=PATIENCE_S)
    body = {"model": GPT2, "prompt": "1, 2, 3, 4, 5,", "max_tokens": 6, "temperature": 0}
    reply = httpx.post(f"http://{endpoints(chat)[0]}:8000/v1/completions", json=body, timeout=120)
    assert reply.json()["choices"][0]["text"] == " 6, 7, 8,"


def test_a_bad_flag_stalls_with_its_cause(cluster, namespace, generated):
    flags = ["--enforce-eager", "--reasoning-parser=nonesuch"]
    message = stall(cluster, namespace, on_vllm(generated.target, vllm={"args": flags}))
    assert "nonesuch" in message


def test_a_model_that_vllm_cannot_load_stalls_with_its_cause(cluster, namespace, generated, tmp_path):
    folder = Path(shutil.copytree(generated.draft, tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["UnheardOfForCausalLM"]}))
    assert "UnheardOfForCausalLM" in stall(cluster, namespace, on_vllm(str(folder)))


def test_too_little_memory_stalls_with_its_cause(cluster, namespace, generated):
    assert "memory" in stall(cluster, namespace, on_vllm(generated.target, kv_size="100Ti"))


def test_a_replica_of_two_pods_answers_as_transformers_does_and_keeps_to_loopback(cluster, namespace, generated):
    spec = on_vllm(generated.target, generated.draft, speculation={"mode": "Fixed", "k": 2, "maxK": 2})
    spec["target"] |= {"tensorParallel": 2, "nodes": 2}
    chat = Resource(cluster, namespace, spec)
    chat.condition("Ready", timeout=PATIENCE_S)
    [leader] = endpoints(chat)
    reply = text(chat, leader, PROMPTS[0])
    assert reply == greedy_reply(generated.target, PROMPTS[0], REPLY_TOKENS)
    check_that_the_draft_rests_and_catches_up(chat, leader, generated.target)
    assert len(chat.pods()) == 2
    for pod in chat.pods():
        assert listening_addresses(pod) - {"127.0.0.1"} == {address(pod)}
    chat.kubectl("delete", "specdep/chat")
    eventually(lambda: not chat.items("statefulsets,pods"))


def check_that_the_draft_rests_and_catches_up(chat, leader, target):
    """A prompt that is cached at K = 0 lacks the draft's KV, until every rank has followed a plan to catch up."""
    expected = greedy_reply(target, LONG_PROMPT, REPLY_TOKENS)
    counters = (metrics.PREFIX_HITS, metrics.DRAFT_TOKENS, metrics.ACCEPTED_TOKENS)

    def counts_of_a_reply(mode, k):
        chat.patch(speculation={"mode": mode})
        eventually(lambda: total([leader], metrics.K) == k)
        before = {name: total([leader], name) for name in counters}
        assert text(chat, leader, LONG_PROMPT) == expected
        return {name: total([leader], name) - before[name] for name in counters}

    processes = chat.processes()
    assert counts_of_a_reply("Disabled", k=0)[metrics.DRAFT_TOKENS] == 0
    resumed = counts_of_a_reply("Fixed", k=2)
    assert resumed[metrics.PREFIX_HITS] > 0
    assert resumed[metrics.ACCEPTED_TOKENS] > resumed[metrics.DRAFT_TOKENS] / 2
    assert chat.processes() == processes


def greedy_reply(folder, prompt, tokens):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    output = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(output[0, -tokens:])

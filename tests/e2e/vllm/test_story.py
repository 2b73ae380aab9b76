"""One resource's life on real vLLM, through its gateway and under load.

With SPECFLEET_VLLM_MODELS=smollm2 it serves SmolLM2-1.7B-Instruct and the 135M draft, which needs 20 GB of memory.
Run it with `-s` to see each step and its time.
"""

import os
import time

import pytest

from specfleet_api import metrics
from tests.e2e.vllm.clients import HOT, Load, endpoints, ready_addresses, texts
from tests.e2e.vllm.models import MAX_MODEL_LEN, SMOLLM2, on_vllm
from tests.e2e.vllm.processes import address, listening_addresses, main_process
from tests.support.deployment import Resource, eventually, pods, restarts, samples, total

ON_SMOLLM2 = {"generated": False, "smollm2": True}[os.environ.get("SPECFLEET_VLLM_MODELS", "generated")]
pytestmark = [
    pytest.mark.full,
    pytest.mark.slow,
    pytest.mark.timeout(7200),
    pytest.mark.vllm(*([SMOLLM2.target, SMOLLM2.draft] if ON_SMOLLM2 else [])),
]

PATIENCE_S = 900
ROOM_FOR_TWO = {"ephemeral-storage": "400Ti"}
"""The node claims 1Pi, so the scheduler lets no more than two such pods live at once, stopping ones included."""
DRAFTS = "vllm:spec_decode_num_drafts_total"
DRAFT_TOKENS = "vllm:spec_decode_num_draft_tokens_total"


def test_a_resource_on_vllm_is_tuned_scaled_and_rolled_and_answers_as_plain_vllm_does(cluster, namespace, request):
    story = Story(cluster, namespace, SMOLLM2 if ON_SMOLLM2 else request.getfixturevalue("generated"))
    story.step(story.apply_leads_to_an_answer)
    story.step(story.k_changes_with_no_restart)
    with story.load.running(clients=1):
        story.step(story.scale_up)
        story.step(story.a_useless_draft_reaches_k_0)
        story.step(story.the_draft_is_unloaded)
        story.step(story.a_recovery_reloads_the_draft)
    with story.load.running(clients=2):
        story.step(story.scale_down)
        story.step(story.roll_out)
        story.step(story.change_the_runtime_and_back)
    print(f"{story.load.answered} requests were answered under load, and none failed")


class Story:
    """The steps of the test. Each begins where the one before it ends."""

    def __init__(self, cluster, namespace, pair):
        self.requests = ROOM_FOR_TWO | {"cpu": str(pair.cores)}
        self.pair = pair
        spec = on_vllm(
            pair.target,
            pair.draft,
            kv_size=pair.kv_size,
            speculation={"k": 4, "maxK": 6, "unloadAfter": "20s"},
            gateway={"replicas": 1},
            resources={"requests": self.requests},
        )
        self.chat = Resource(cluster, namespace, spec)
        self.expected = {}
        """Plain vLLM's greedy reply to each prompt."""
        self.load = Load(self.chat, self.expected)

    def step(self, step):
        started_at = time.monotonic()
        step()
        print(f"{time.monotonic() - started_at:5.0f} s  {step.__name__.replace('_', ' ')}", flush=True)

    def apply_leads_to_an_answer(self):
        self.expected |= self.ask_plain_vllm()
        assert len(set(self.expected.values())) == len(self.expected)
        self.settle(replicas=1)
        [engine] = self.engines()
        [gateway] = endpoints(self.chat)
        assert gateway != address(engine)
        assert texts(self.chat, gateway) == self.expected
        assert samples(address(engine), metrics.PLUGIN)[0].labels["live"] == "true"
        assert listening_addresses(engine) - {"127.0.0.1"} == {address(engine)}

    def k_changes_with_no_restart(self):
        before = self.chat.processes()
        engine = address(self.engines()[0])
        for k in (2, 5, 0):
            self.chat.patch(speculation={"mode": "Fixed", "k": k} if k else {"mode": "Disabled"})
            self.until(lambda k=k: total([engine], metrics.K) == k)
            drafts = total([engine], DRAFTS)
            tokens = total([engine], DRAFT_TOKENS)
            assert texts(self.chat, endpoints(self.chat)[0]) == self.expected
            drafts = total([engine], DRAFTS) - drafts
            tokens = total([engine], DRAFT_TOKENS) - tokens
            # The last draft of a reply may be shorter.
            assert k - 1 < tokens / drafts <= k if k else tokens == 0
            # So small a top_p leaves only the greedy choice, if drafts are verified with the request's own settings.
            assert texts(self.chat, engine, temperature=HOT, top_p=1e-6) == self.expected
        self.chat.patch(speculation={"mode": "Adaptive", "k": 4})
        self.chat.condition("Speculating", reason="Adaptive")
        assert self.chat.processes() == before

    def scale_up(self):
        self.chat.patch(rollout={"maxSurge": 0, "maxUnavailable": 1})  # There is no room for a third pod.
        self.chat.kubectl("scale", "specdep/chat", "--replicas=2")
        self.settle(replicas=2)
        for engine in self.engines():
            assert texts(self.chat, address(engine)) == self.expected
        self.until(lambda: self.chat.status["speculation"]["k"] > 0)

    def a_useless_draft_reaches_k_0(self):
        before = self.chat.processes()
        self.load.temperature = HOT
        self.until(lambda: total(map(address, self.engines()), metrics.K) == 0)
        self.chat.condition("Speculating", "False", reason="Fallback")
        assert self.chat.processes() == before

    def the_draft_is_unloaded(self):
        before = self.chat.processes()
        self.until_decided("UnloadDraft")
        self.until(lambda: self.have_the_draft() == [False, True])
        [plain] = (engine for engine in self.engines() if not samples(address(engine), metrics.DRAFT))
        [probe] = (engine for engine in self.engines() if samples(address(engine), metrics.DRAFT))
        assert probe["metadata"]["uid"] in dict(before)
        assert not any("speculative" in word for word in main_process(plain).cmdline())
        assert texts(self.chat, address(plain)) == self.expected
        self.settle(replicas=2)

    def a_recovery_reloads_the_draft(self):
        self.load.temperature = 0
        self.until_decided("ReloadDraft")
        self.until(lambda: self.have_the_draft() == [True, True])
        self.settle(replicas=2)
        self.chat.condition("Speculating", reason="Adaptive")

    def scale_down(self):
        self.chat.kubectl("scale", "specdep/chat", "--replicas=1")
        self.settle(replicas=1)

    def roll_out(self):
        self.chat.patch(rollout={"maxSurge": 1, "maxUnavailable": 0})
        self.replace_the_engine(batching={"maxSequences": 8})

    def change_the_runtime_and_back(self):
        bundled = self.replace_the_engine(runtime="Specfleet", vllm=None)
        assert "specfleet.dev/runtime" not in bundled["metadata"]["labels"]
        back = self.replace_the_engine(runtime="vLLM", vllm={"args": ["--enforce-eager"]})
        assert back["metadata"]["labels"]["specfleet.dev/runtime"] == "vllm"

    def ask_plain_vllm(self):
        """Returns the greedy replies of a pod of stock vLLM, which has nothing of ours."""
        command = ["python3", "-m", "vllm.entrypoints.openai.api_server", f"--model={self.pair.target}"]
        command += ["--served-model-name=chat", "--dtype=float32", "--enforce-eager"]
        command += [f"--max-model-len={MAX_MODEL_LEN}", f"--kv-cache-memory-bytes={2**29}"]
        container = {
            "name": "vllm",
            "image": "vllm/vllm-openai",
            "command": command,
            "env": [{"name": "OMP_NUM_THREADS", "value": str(self.pair.cores)}],
            "resources": {"requests": self.requests},
            "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1},
        }
        pod = {"metadata": {"name": "stock"}, "spec": {"containers": [container], "restartPolicy": "Never"}}
        self.chat.cluster.request("POST", f"/api/v1/namespaces/{self.chat.namespace}/pods", json=pod)

        def ready():
            found = self.chat.get("pod/stock")
            assert found["status"]["phase"] != "Failed"
            return ready_addresses([found])

        replies = texts(self.chat, self.until(ready)[0])
        self.chat.kubectl("delete", "pod/stock")
        return replies

    def replace_the_engine(self, **spec):
        [old] = self.engines()
        self.chat.patch(**spec)
        self.until(lambda: self.chat.get("pod", old["metadata"]["name"]) is None)
        self.settle(replicas=1)
        answered = self.load.answered
        self.until(lambda: self.load.answered > answered + 4)
        [new] = self.engines()
        return new

    def engines(self):
        """The engine pods that are ready."""
        return [pod for pod in pods(self.chat, "engine") if ready_addresses([pod])]

    def have_the_draft(self):
        return sorted(bool(samples(address(engine), metrics.DRAFT)) for engine in self.engines())

    def settle(self, replicas):
        """Waits until just these replicas and the gateway exist, all ready and none ever restarted."""
        self.until(lambda: len(self.engines()) == replicas and len(self.chat.pods()) == replicas + 1)
        self.chat.condition("Ready")
        self.chat.condition("Reconciling", "False")
        assert not any(map(restarts, self.chat.pods()))

    def until_decided(self, action):
        self.until(lambda: action in (decision["action"] for decision in self.chat.status["decisions"]))

    def until(self, check):
        """Waits for `check`, but fails at once if a request does or the resource stalls."""

        def checked():
            self.load.check()
            conditions = self.chat.status.get("conditions", [])
            assert not [each for each in conditions if (each["type"], each["status"]) == ("Stalled", "True")]
            return check()

        return eventually(checked, PATIENCE_S, lambda: self.chat.kubectl("describe", "specdep/chat"), pause_s=0.5)

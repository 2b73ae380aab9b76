"""Steps of a rollout under load, for both runtimes. The models are those of tests/support/rollout_models.py."""

import itertools
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from specfleet_api import metrics
from specfleet_api.kube.conditions import is_ready, true_condition
from specfleet_api.kube.labels import CANARY_LABEL, CANARY_WEIGHT_ANNOTATION
from tests.support.deployment import addresses_of, eventually, kill, leader, pods, settled, total
from tests.support.gitops_health import argo, kstatus

PATIENCE_S = 600
LENIENT = {"weight": 50, "duration": "6s", "maxSlowdown": 20}
"""A canary that a busy machine cannot fail."""
_PAUSE_S = 0.05


class Rollouts:
    """A resource, and clients that fail if a request does, or if a reply is not a sound model's."""

    def __init__(self, chat):
        self.chat = chat
        self.answered = 0
        self._senders = []
        self._model = None
        settled(chat)

    @contextmanager
    def under_load(self, clients=2):
        stop = threading.Event()
        numbers = itertools.count()
        with ThreadPoolExecutor(clients) as pool:
            self._senders = [pool.submit(self._send, stop, numbers) for _ in range(clients)]
            try:
                yield
            finally:
                stop.set()
        self.until(lambda: self.answered)

    @contextmanager
    def naming(self, model):
        """The clients ask for this model, in place of the resource's name."""
        self._model = model
        yield
        self._model = None

    def _send(self, stop, numbers):
        while not stop.is_set():
            number = next(numbers)
            addresses = self._endpoints()
            address = addresses[number % len(addresses)]
            answer = self.chat.complete(address, f"Request {number}", max_tokens=16, model=self._model)
            assert answer.choices[0].message.content.isspace(), "only ruined weights give anything but spaces"
            self.answered += 1
            time.sleep(_PAUSE_S)

    def _endpoints(self):
        """Where a real cluster would route the Service."""
        selector = ",".join(map("=".join, self.chat.get("service/chat")["spec"]["selector"].items()))
        return addresses_of(pod for pod in self.chat.items("pods", "-l", selector) if is_ready(pod["status"]))

    def until(self, check):
        """Waits for `check`, but fails at once if a client has."""

        def checked():
            for sender in self._senders:
                if sender.done():
                    sender.result()
            return check()

        return eventually(checked, PATIENCE_S, lambda: self.chat.kubectl("describe", "specdep/chat"))

    def canaries(self):
        return self.chat.items("pods", "-l", CANARY_LABEL)

    def replicas(self):
        """The uid of each pod of the serving revision."""
        return {pod["metadata"]["uid"] for pod in pods(self.chat, "engine") if CANARY_LABEL not in _labels(pod)}

    def verdict(self):
        """Waits until the present spec has been promoted or rolled back, and returns that decision."""

        def found():
            status = self.chat.until(lambda status: True)
            stall = true_condition(status, "Stalled")
            assert not stall or stall["reason"] == "CanaryFailed", stall
            actions = ("TryTarget", "PromoteTarget", "RollBack")
            latest = [each for each in status["decisions"] if each["action"] in actions][-1]
            return latest["action"] != "TryTarget" and latest

        return self.until(found)

    def is_rolled_back(self, **spec):
        """Returns the message of the stall. The old pods must be untouched, and the new ones gone."""
        before = self.replicas()
        self.chat.patch(**spec)
        verdict = self.verdict()
        assert verdict["action"] == "RollBack", verdict
        message = self.chat.condition("Stalled", reason="CanaryFailed")["message"]
        found = self.chat.get("specdep/chat")
        assert (kstatus(found), argo(found)) == ("Failed", ("Degraded", f"CanaryFailed: {message}"))
        self.until(lambda: not self.canaries() and not self.chat.get("deployment/chat-canary"))
        assert self.replicas() == before
        return message

    def goes_through(self, meanwhile=lambda: None, **spec):
        """Returns the reason for the promotion."""
        before = self.replicas()
        self.chat.patch(**spec)
        meanwhile()
        verdict = self.verdict()
        assert verdict["action"] == "PromoteTarget", verdict
        self.until(lambda: not self.replicas() & before and is_ready(self.chat.status))
        answered = self.answered
        self.until(lambda: self.answered > answered + 4)
        return verdict["reason"]

    def kill_the_operator_in_mid_canary(self):
        """The canary keeps its pod and its share while no operator runs, and the next one goes on with its counts."""
        self.until(lambda: self.chat.status["state"]["revision"].get("candidate", {}).get("new", {}).get("replies"))
        [canary] = self.canaries()
        kill(leader(self.chat.cluster))
        served = total(addresses_of([canary]), metrics.REQUEST_SUCCESS)
        self.until(lambda: total(addresses_of([canary]), metrics.REQUEST_SUCCESS) > served)
        stored = self.chat.status["state"]["revision"]["candidate"]["new"]["replies"]

        def counted():
            return self.chat.status["state"]["revision"]["candidate"]["new"]["replies"]

        assert self.until(lambda: (replies := counted()) != stored and replies) > stored
        [same] = self.canaries()
        assert same["metadata"]["uid"] == canary["metadata"]["uid"]
        assert same["metadata"]["annotations"][CANARY_WEIGHT_ANNOTATION] == "50"


def _labels(pod):
    return pod["metadata"]["labels"]


def revision_in(message):
    return re.search(r"rollout\.accept: (\S+)", message)[1]

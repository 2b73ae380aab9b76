"""What goes wrong. Each fault returns once it has been dealt, and not once the fleet has recovered."""

import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil

from specfleet_api.kube.conditions import is_ready
from specfleet_cli.cluster.control_plane import API_SERVER
from tests.support.deployment import eventually, operator_pods

FREEZE_S = 14
"""Longer than a gateway waits for an engine's report."""


def process_of(pod):
    """The pod's process, or None unless the pod is ready."""
    if "deletionTimestamp" in pod["metadata"] or not is_ready(pod["status"]):
        return None
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pod["metadata"]["annotations"]["specfleet.dev/pid"]))


def component(pod):
    return pod["metadata"]["labels"]["app.kubernetes.io/component"]


class Faults:
    """Each method in `NAMES` injects one fault into the resource `chat` or its cluster."""

    NAMES = ("kill_engine", "kill_draft", "kill_operator", "freeze", "restart_api", "roll", "ruin_draft")

    def __init__(self, chat, models, rng):
        self.chat = chat
        self.rng = rng
        self.drafts = cycle([models.useless_draft, models.draft])
        self.batches = cycle([15, 16])

    def schedule(self, rounds):
        return [name for _ in range(rounds) for name in self.rng.sample(self.NAMES, len(self.NAMES))]

    def pods(self):
        return self.chat.pods() + operator_pods(self.chat.cluster)

    def kill_engine(self):
        self._victim("engine").kill()

    def kill_draft(self):
        self._victim("draft").kill()

    def kill_operator(self):
        self._victim("operator").kill()

    def freeze(self):
        victim = self._victim("engine", "draft")
        victim.suspend()
        time.sleep(FREEZE_S)
        with suppress(psutil.NoSuchProcess):
            victim.resume()

    def restart_api(self):
        local = self.chat.cluster.local
        old = psutil.Process(local.processes.pid(API_SERVER))
        argv = old.cmdline()
        env = old.environ()
        cwd = Path(old.cwd())
        old.kill()
        time.sleep(3)
        local.processes.spawn(API_SERVER, argv, env=env, cwd=cwd, log=local.layout.log(API_SERVER))
        eventually(lambda: self.chat.cluster.kubectl("get", "--raw=/readyz", check=False) == "ok")

    def roll(self):
        self.chat.patch(batching={"maxSequences": next(self.batches)})

    def ruin_draft(self):
        """Swaps in the useless draft, and on the next call the good one again."""
        self.chat.patch(draft={"model": next(self.drafts)})

    def _victim(self, *components):
        def ready():
            return [process for pod in self.pods() if component(pod) in components and (process := process_of(pod))]

        return self.rng.choice(eventually(ready, 300))

"""The demo's stage in which the fleet trains a better draft on its own replies, and promotes it."""

import json
import shlex
from datetime import UTC, datetime

from specfleet_api.status import LearningPhase
from specfleet_cli.cluster.lifecycle import LocalCluster
from specfleet_cli.demo.screen import Screen
from specfleet_cli.demo.traffic import DemoClients
from specfleet_cli.demo.watcher import ResourceWatcher
from specfleet_cli.demo.workloads import HELP_DESK
from specfleet_cli.top import view
from specfleet_cli.top.source import Resource

_ROUND_TOKENS = 2500
_CLAIM_NAME = "drafts"
_CLAIM = {
    "apiVersion": "v1",
    "kind": "PersistentVolumeClaim",
    "metadata": {"name": _CLAIM_NAME},
    "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "4Gi"}}},
}
_PATCH = {
    "spec": {
        "draft": {"learning": {"store": {"claimName": _CLAIM_NAME}, "roundTokens": _ROUND_TOKENS}},
        "speculation": {"fallbackBelow": None},  # The example's strict one would start the round on too few tokens.
    }
}
_SETBACKS = ("TrainFailed", "RejectDraft", "KeepDraft")
"""The decisions that end a round without a promotion."""


class LearningStage:
    """Switches learning on for the resource `name`, and follows its first round."""

    def __init__(
        self, cluster: LocalCluster, name: str, traffic: DemoClients, watcher: ResourceWatcher, screen: Screen
    ) -> None:
        self._cluster = cluster
        self._name = name
        self._traffic = traffic
        self._watcher = watcher
        self._screen = screen

    def run(self) -> None:
        self._switch_on()
        self._collect()
        self._train()
        self._try()
        self._show_versions()

    def _switch_on(self) -> None:
        self._traffic.stop()
        self._screen.say("Learning keeps users' replies, so it is off until a claim is named to hold them.")
        self._screen.say(self._cluster.kubectl("apply", "-f", "-", input=json.dumps(_CLAIM)).strip())
        old_addresses = set(self._traffic.addresses)
        patch = ["patch", "specdep", self._name, "--type=merge", "-p", json.dumps(_PATCH)]
        self._screen.command(shlex.join(["kubectl", *patch]), self._cluster.kubectl(*patch))
        self._watcher.until(
            "an engine that captures replies",
            lambda: self._traffic.addresses and old_addresses.isdisjoint(self._traffic.addresses),
        )

    def _collect(self) -> None:
        self._screen.say(
            f'A help desk\'s customers now ask questions such as "{HELP_DESK.prompt(0)}" The answers are much alike,'
            f" and the draft has never seen them. A round of training starts after {_ROUND_TOKENS} tokens."
        )
        self._traffic.set_load(HELP_DESK, clients=1)
        self._watcher.until_decided("TrainDraft")

    def _train(self) -> None:
        self._screen.say("A Job tunes the draft on those replies. The client pauses, to leave it this machine's cores.")
        self._traffic.stop()
        self._watcher.until("the end of training", lambda: not self._is_training(), unless=_SETBACKS)

    def _is_training(self) -> bool:
        learning = self._watcher.status.learning
        return learning is not None and learning.phase == LearningPhase.TRAINING

    def _try(self) -> None:
        self._screen.say("The client returns, and the two drafts take turns. The new one stays only if it is faster.")
        self._traffic.set_load(HELP_DESK, clients=1)
        self._watcher.until_decided("PromoteDraft", unless=_SETBACKS)
        self._traffic.stop()

    def _show_versions(self) -> None:
        resource = Resource.model_validate(self._cluster.get("specdep", self._name))
        lines = view.lines([resource], datetime.now(UTC), namespaces=False, decisions=0)
        self._screen.command("specfleet top --once --decisions=0", "\n".join(line.plain for line in lines))

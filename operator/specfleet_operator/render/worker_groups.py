"""Builds the workers of a replica of several pods, and chooses which group the scheduler may place next.

The Deployment makes the leaders, and each leader owns a StatefulSet of its workers. So groups scale and roll as single
pods do, and the garbage collector removes the workers once their leader has drained.
"""

from collections.abc import Sequence

from specfleet_api.kube.labels import DEPLOYMENT_LABEL, ROLE_LABEL, WORKER
from specfleet_api.kube.owners import controller_uid
from specfleet_api.resource import RuntimeName
from specfleet_api.settings import RETIRE_S
from specfleet_operator.kube.manifests import Manifest, annotation, digest
from specfleet_operator.kube.names import (
    ENGINE,
    LEADER_LABEL,
    PLACEMENT_GATE,
    SETTINGS_ANNOTATION,
    labels,
)
from specfleet_operator.observe.snapshot import WorkerGroup
from specfleet_operator.render.merge import merge
from specfleet_operator.runtimes.registry import RUNTIMES

_LEADERS_ONLY = ("ports", "startupProbe", "livenessProbe", "readinessProbe", "lifecycle")
"""Container fields that a worker lacks. It has no port: the leader watches it, and is ready only with its group."""
_NAME_LENGTH = 38
"""A StatefulSet's name goes into a label with a hash, which leaves it 52 characters."""


def stateful_set(group: WorkerGroup) -> Manifest:
    """Builds a group's workers from its leader's own template, so that in a rollout old leaders keep old workers."""
    leader = group.leader["metadata"]
    template = group.template
    name = template["metadata"]["labels"][DEPLOYMENT_LABEL]
    worker_labels = labels(name) | {ROLE_LABEL: WORKER, LEADER_LABEL: leader["uid"]}
    leader_labels = {key: value for key, value in template["metadata"]["labels"].items() if key != "pod-template-hash"}
    engine = next(container for container in template["spec"]["containers"] if container["name"] == ENGINE)
    container = {key: value for key, value in engine.items() if key not in _LEADERS_ONLY}
    pod = {key: value for key, value in template["spec"].items() if key != "schedulingGates"}
    pod["terminationGracePeriodSeconds"] += RETIRE_S
    owner = {"apiVersion": "v1", "kind": "Pod", "name": leader["name"], "uid": leader["uid"], "controller": True}
    runtime = RUNTIMES[RuntimeName.of_pod(leader_labels)]
    copies = {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {
            "namespace": leader["namespace"],
            "name": f"{name[:_NAME_LENGTH]}-w-{digest(leader['uid'])[:10]}",
            "labels": worker_labels,
            "ownerReferences": [owner],
        },
        "spec": {
            "replicas": group.size,
            "serviceName": "",
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": worker_labels},
            "template": {
                "metadata": {
                    "labels": leader_labels | worker_labels,
                    "annotations": template["metadata"]["annotations"],
                },
                "spec": pod | {"containers": [container]},
            },
        },
    }
    return merge(copies, {"spec": runtime.workers(engine, group.leader["status"]["podIP"])})


def next_to_place(groups: Sequence[WorkerGroup]) -> list[WorkerGroup]:
    """The groups whose leader's scheduling gate is to open: one group of each template at a time.

    Otherwise leaders could take every GPU, and leave none for a worker. Templates with the same settings count as one,
    as those of the main and the plain Deployment do.
    """
    chosen: dict[str | None, WorkerGroup] = {}
    for group in sorted(groups, key=_gated):
        placed_pods = sum(bool(pod["spec"].get("nodeName")) for pod in (group.leader, *group.workers))
        if placed_pods < 1 + group.size:
            chosen.setdefault(annotation(group.template, SETTINGS_ANNOTATION) or controller_uid(group.leader), group)
    return [group for group in chosen.values() if _gated(group)]


def _gated(group: WorkerGroup) -> bool:
    return {"name": PLACEMENT_GATE} in group.leader["spec"].get("schedulingGates", [])

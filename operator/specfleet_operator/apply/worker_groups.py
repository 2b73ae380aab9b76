"""Replicas of several pods. The Deployment makes the leaders, and each leader owns a StatefulSet of its workers.

So groups scale and roll as single pods do, and the garbage collector removes the workers once their leader has drained.
"""

from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus

from specfleet_api.resource import DEPLOYMENT_LABEL, ROLE_LABEL, WORKER
from specfleet_api.settings import RETIRE_S
from specfleet_operator.kube.client import ApiError, Kube
from specfleet_operator.kube.names import (
    ENGINE,
    LEADER_LABEL,
    NODES_ANNOTATION,
    PLACEMENT_GATE,
    RENDERED_ANNOTATION,
    labels,
)
from specfleet_operator.observe.pods import controller_uid, read_pod
from specfleet_operator.observe.snapshot import Group, Manifest, Observation, Pod, Stall, digest
from specfleet_operator.render.merge import merge

_LEADERS_ONLY = ("ports", "startupProbe", "livenessProbe", "readinessProbe", "lifecycle")
"""A worker has no port. The leader watches it, and is ready only while the whole group is."""
_NAME_LENGTH = 38
"""A StatefulSet's name goes into a label with a hash, which leaves it 52 characters."""


def find_groups(
    owned: Sequence[Pod], pods: Sequence[Manifest], replica_sets: Sequence[Manifest], stateful_sets: Sequence[Manifest]
) -> list[Group]:
    """Oldest first."""
    templates = {each["metadata"]["uid"]: each["spec"]["template"] for each in replica_sets}
    by_owner = {controller_uid(each): each for each in stateful_sets}
    leading, groups = {pod.uid for pod in owned if pod.leads}, []
    for leader in sorted(pods, key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"])):
        template = templates.get(controller_uid(leader), {})
        if leader["metadata"]["uid"] in leading and NODES_ANNOTATION in template["metadata"].get("annotations", {}):
            live = by_owner.get(leader["metadata"]["uid"])
            workers = [pod for pod in pods if live and controller_uid(pod) == live["metadata"]["uid"]]
            groups.append(Group(leader, template, live, tuple(workers)))
    return groups


def with_workers(pod: Pod, group: Group | None) -> Pod:
    """A leader stands for its group: what keeps a worker from running is its problem too."""
    if group is None or not group.stateful_set:
        return pod
    workers = [read_pod(worker, pod.current) for worker in group.workers]
    pod = replace(pod, absent_workers=max(0, group.size - sum(worker.ready for worker in workers)))
    for worker in () if pod.ready else workers:
        if worker.unschedulable is not None and pod.unschedulable is None:
            pod = replace(pod, unschedulable=f"its worker {worker.name}: {worker.unschedulable}")
        # A worker also exits whenever its leader does, so its crashes say nothing.
        if worker.failure and worker.failure.reason != "EngineCrashing":
            cause = replace(worker.failure, message=f"worker {worker.name}: {worker.failure.message}")
            pod = pod if pod.failure and pod.failure.reason != "EngineCrashing" else replace(pod, failure=cause)
    return pod


def stateful_set(group: Group) -> Manifest:
    """From the leader's own template, so that in a rollout old leaders keep old workers."""
    leader, template = group.leader["metadata"], group.template
    name = template["metadata"]["labels"][DEPLOYMENT_LABEL]
    ours = labels(name) | {ROLE_LABEL: WORKER, LEADER_LABEL: leader["uid"]}
    theirs = {key: value for key, value in template["metadata"]["labels"].items() if key != "pod-template-hash"}
    engine = next(container for container in template["spec"]["containers"] if container["name"] == ENGINE)
    container = {key: value for key, value in engine.items() if key not in _LEADERS_ONLY}
    container["args"] = [f"--leader={group.leader['status']['podIP']}", *engine["args"]]
    pod = {key: value for key, value in template["spec"].items() if key != "schedulingGates"}
    pod["terminationGracePeriodSeconds"] += RETIRE_S
    owner = {"apiVersion": "v1", "kind": "Pod", "name": leader["name"], "uid": leader["uid"], "controller": True}
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {
            "namespace": leader["namespace"],
            "name": f"{name[:_NAME_LENGTH]}-w-{digest(leader['uid'])[:10]}",
            "labels": ours,
            "ownerReferences": [owner],
        },
        "spec": {
            "replicas": group.size,
            "serviceName": "",
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": ours},
            "template": {
                "metadata": {"labels": theirs | ours, "annotations": template["metadata"]["annotations"]},
                "spec": pod | {"containers": [container]},
            },
        },
    }


def next_to_place(groups: Sequence[Group]) -> list[Group]:
    """One group of each template at a time. Otherwise leaders could take every GPU, and leave none for a worker."""
    chosen: dict[str | None, Group] = {}
    for group in sorted(groups, key=_gated):
        if sum(bool(pod["spec"].get("nodeName")) for pod in (group.leader, *group.workers)) <= group.size:
            chosen.setdefault(controller_uid(group.leader), group)
    return [group for group in chosen.values() if _gated(group)]


def _gated(group: Group) -> bool:
    return {"name": PLACEMENT_GATE} in group.leader["spec"].get("schedulingGates", [])


async def complete_groups(kube: Kube, seen: Observation) -> bool:
    """Lets the next leader be placed, and gives workers to each that has an address. Says whether it wrote."""
    released = next_to_place(seen.groups)
    due = [(group, child) for group in seen.groups if (child := _due(group))]
    try:
        for group in released:
            metadata = {key: group.leader["metadata"][key] for key in ("namespace", "name", "uid")}
            gates = [gate for gate in group.leader["spec"]["schedulingGates"] if gate["name"] != PLACEMENT_GATE]
            await kube.merge({"kind": "Pod", "metadata": metadata, "spec": {"schedulingGates": gates}})
        for group, child in due:
            await kube.apply(child, force=group.stateful_set is not None)
    except ApiError as error:
        if error.status in (HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY):
            raise Stall("ApplyRefused", f"the workers of pod {group.leader['metadata']['name']}: {error}") from error
        if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):  # the leader has just gone
            raise
    return bool(released or due)


def _due(group: Group) -> Manifest | None:
    if not group.leader["status"].get("podIP"):
        return None
    child, live = stateful_set(group), group.stateful_set
    wanted = digest(child)
    if live and (live["metadata"].get("annotations", {}).get(RENDERED_ANNOTATION), live["spec"]["replicas"]) == (
        wanted,
        group.size,
    ):
        return None
    return merge(child, {"metadata": {"annotations": {RENDERED_ANNOTATION: wanted}}})

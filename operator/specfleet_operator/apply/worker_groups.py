"""Writes what a replica of several pods needs: it opens its leader's scheduling gate and applies its workers."""

from http import HTTPStatus

from specfleet_operator.causes import Stall
from specfleet_operator.kube.client import ApiError, KubeClient
from specfleet_operator.kube.manifests import Manifest, annotation, digest
from specfleet_operator.kube.names import (
    PLACEMENT_GATE,
    RENDERED_ANNOTATION,
)
from specfleet_operator.observe.snapshot import Observation, WorkerGroup
from specfleet_operator.render.merge import merge
from specfleet_operator.render.worker_groups import next_to_place, stateful_set


async def apply_worker_groups(kube: KubeClient, observed: Observation) -> bool:
    """Lets the next leader be placed, and gives workers to each that has an address. Returns whether it wrote."""
    released = next_to_place(observed.groups)
    manifests = [(group, _stateful_set_to_apply(group)) for group in observed.groups]
    due = [(group, child) for group, child in manifests if child]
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


def _stateful_set_to_apply(group: WorkerGroup) -> Manifest | None:
    """None if the leader has no address yet, or its StatefulSet is as it should be."""
    if not group.leader["status"].get("podIP"):
        return None
    child = stateful_set(group)
    wanted = digest(child)
    live = group.stateful_set
    if live and annotation(live, RENDERED_ANNOTATION) == wanted and live["spec"]["replicas"] == group.size:
        return None
    return merge(child, {"metadata": {"annotations": {RENDERED_ANNOTATION: wanted}}})

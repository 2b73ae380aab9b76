"""Lets a running Deployment keep a pod template of an earlier layout until its pods must roll anyway.

Upgrading the operator must restart no pod. So whoever changes what is rendered for an unchanged spec also changes
`LAYOUT`, and leaves the digests in the template's annotations as they are: they tell when the spec has changed.
"""

from collections.abc import Sequence

from specfleet_api.kube.conditions import true_condition
from specfleet_api.resource import RuntimeName
from specfleet_api.settings import CPU_REQUEST_ENV
from specfleet_operator.kube.manifests import Manifest, annotation, digest, parse_quantity
from specfleet_operator.kube.names import (
    DRAFT_ANNOTATION,
    KEPT_ANNOTATION,
    LAYOUT_ANNOTATION,
    MODEL_VARIABLE,
    SETTINGS_ANNOTATION,
    STORE_ANNOTATION,
    TOKEN_ANNOTATION,
)

LAYOUT = "4"
"""The version of the pod templates' shape."""


def keep_running_template(
    body: Manifest, live: Manifest | None, *, resources: Manifest | None = None, pod_fields: Sequence[str] = ()
) -> Manifest:
    """Returns the Deployment `body`, with the live template in place of its own if only the layout has changed.

    A template without the settings annotation is compared part by part. For that, `resources` are those that the spec
    sets, and `pod_fields` are the fields of the pod that follow from the spec alone.
    """
    if live is None or _admits_no_pod(live):
        return body
    wanted = body["spec"]["template"]
    running = live["spec"]["template"]
    if annotation(running, LAYOUT_ANNOTATION) == annotation(wanted, LAYOUT_ANNOTATION):
        return body
    # This changes with the spec, and also when somebody edits the template, which has begun a rollout.
    record = digest([_origin(wanted), annotation(wanted, SETTINGS_ANNOTATION), running])
    if annotation(live, KEPT_ANNOTATION):
        same_settings = annotation(live, KEPT_ANNOTATION) == record
    elif annotation(running, SETTINGS_ANNOTATION):
        same_settings = annotation(running, SETTINGS_ANNOTATION) == annotation(wanted, SETTINGS_ANNOTATION)
    else:
        same_resources = _amounts(_container(running).get("resources", {})) == _amounts(resources or {})
        same_settings = same_resources and _parts(running, pod_fields) == _parts(wanted, pod_fields)
    if not same_settings or _origin(running) != _origin(wanted):
        return body
    return body | {"metadata": {"annotations": {KEPT_ANNOTATION: record}}, "spec": body["spec"] | {"template": running}}


def with_live_template(body: Manifest, live: Manifest) -> Manifest:
    """Returns the Deployment `body` with the live template, whatever the spec has become."""
    return body | {"spec": body["spec"] | {"template": live["spec"]["template"]}}


def makes_same_pods(one: Manifest, other: Manifest) -> bool:
    """Whether two Deployments of engines have templates that differ in nothing but their layout."""
    first = one["spec"]["template"]
    second = other["spec"]["template"]
    same_settings = annotation(first, SETTINGS_ANNOTATION) == annotation(second, SETTINGS_ANNOTATION)
    return same_settings and _origin(first) == _origin(second)


def has_rolled_out(live: Manifest) -> bool:
    """Whether a Deployment has all its replicas, each ready and of its template, and no other."""
    status = live.get("status", {})
    counts = {status.get(name, 0) for name in ("replicas", "updatedReplicas", "readyReplicas")}
    return counts == {live["spec"]["replicas"]} and status.get("observedGeneration") == live["metadata"].get(
        "generation"
    )


def runtime_of(deployment: Manifest) -> RuntimeName:
    """The runtime that a Deployment's new pods have or, if they are gateways, front."""
    return RuntimeName.of_pod(deployment["spec"]["template"]["metadata"].get("labels", {}))


def image_of(template: Manifest) -> str:
    return str(_container(template)["image"])


def _admits_no_pod(deployment: Manifest) -> bool:
    """Whether the cluster refuses every pod of the template, so that a new one has none to restart."""
    status = deployment.get("status", {})
    return bool(true_condition(status, "ReplicaFailure")) and not status.get("replicas")


def _container(template: Manifest) -> Manifest:
    container: Manifest = template["spec"]["containers"][0]
    return container


def _origin(template: Manifest) -> list[str]:
    """What, beside the spec's settings, replaces the pods when it changes."""
    origin = [image_of(template), annotation(template, TOKEN_ANNOTATION), annotation(template, DRAFT_ANNOTATION)]
    store = annotation(template, STORE_ANNOTATION)
    return [*origin, store] if store else origin  # stored digests of this list have no store


def _parts(template: Manifest, pod_fields: Sequence[str]) -> list[object]:
    """The parts of a template that its spec decides, and that the API server stores as they were sent."""
    container = _container(template)
    pod = template["spec"]
    return [
        [arg for arg in container["args"] if not arg.startswith("--model=")],
        {
            variable["name"]: variable.get("value") or variable.get("valueFrom", {}).get("secretKeyRef")
            for variable in container["env"]
            if variable["name"] not in (CPU_REQUEST_ENV, MODEL_VARIABLE)
        },
        {
            volume["name"]: volume.get("persistentVolumeClaim", {}).get("claimName")
            or volume.get("hostPath", {}).get("path")
            for volume in pod["volumes"]
        },
        [pod.get(field) or None for field in pod_fields],
    ]


def _amounts(resources: Manifest) -> dict[tuple[str, str], object]:
    """A container's resources as numbers, since the API server stores `0.5` as `500m`."""
    return {(side, name): parse_quantity(amount) for side in resources for name, amount in resources[side].items()}

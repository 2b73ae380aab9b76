"""Finds the features of a pod that a plain process cannot have. Such a pod is reported and not run."""

from collections.abc import Iterator

from specfleet_cli.cluster.agent.api import Json

TOKEN_MOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
"""Where admission mounts the ServiceAccount's token. The agent provides a kubeconfig in its place."""
_UNSUPPORTED_POD_FIELDS = ("initContainers", "activeDeadlineSeconds", "hostAliases", "hostNetwork")
_FOLDER_VOLUMES = {"emptyDir", "hostPath", "persistentVolumeClaim", "configMap", "secret"}
"""The kinds of volume that a folder of the host can stand in for."""
_PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


def unsupported_features(spec: Json) -> list[str]:
    """Describes each feature of a pod's spec that the agent cannot provide."""
    found = [field for field in _UNSUPPORTED_POD_FIELDS if spec.get(field)]
    volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
    for container in spec["containers"]:
        found += [f"{feature} (container {container['name']})" for feature in _in_container(container, volumes)]
    return found


def _in_container(container: Json, volumes: dict[str, Json]) -> Iterator[str]:
    if not container.get("command"):
        yield "an image's own entry point: set `command`"
    for mount in container.get("volumeMounts", []):
        volume = volumes[mount["name"]]
        path = mount["mountPath"]
        if "subPathExpr" in mount:
            yield f"subPathExpr at {path}"
        is_token = "projected" in volume and path == TOKEN_MOUNT
        if not (is_token or volume.keys() & _FOLDER_VOLUMES):
            yield f"the {next(key for key in volume if key != 'name')} volume at {path}"
    for variable in container.get("env", []):
        for source in variable.get("valueFrom", {}).keys() - {"configMapKeyRef", "secretKeyRef", "fieldRef"}:
            yield f"{source} in the variable {variable['name']}"
    hooks = container.get("lifecycle", {})
    if "postStart" in hooks:
        yield "postStart"
    probes = {probe: container.get(probe, {}) for probe in _PROBES}
    for name, handler in (probes | hooks).items():
        if "grpc" in handler:
            yield f"grpc in {name}"
        if any(handler.get(kind, {}).get("host") for kind in ("httpGet", "tcpSocket")):
            yield f"a host other than the pod in {name}"

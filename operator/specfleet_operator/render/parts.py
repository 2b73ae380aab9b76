"""The parts that the engines', the gateway's and the draft pool's workloads share.

A builder merges the parts that it needs in a fixed order, which sets the order of a container's variables. A change to
what an unchanged spec renders, that order included, needs a new `LAYOUT`; see `layout.py`.
"""

from functools import reduce

from specfleet_api.resource import GPU, HUB_TOKEN_KEY, ModelCache, Resources, Rollout, Spec
from specfleet_api.settings import API_KEY_ENV, CONTROL_TOKEN_ENV, LOG_REQUESTS_ENV, TRACES_ENV
from specfleet_api.util.duration import seconds
from specfleet_operator.kube.containers import literal_variables, probes
from specfleet_operator.kube.manifests import Manifest, digest
from specfleet_operator.kube.names import (
    CACHE_VOLUME,
    ENGINE,
    LAYOUT_ANNOTATION,
    SCRATCH_VOLUME,
    SETTINGS_ANNOTATION,
    SHM_VOLUME,
    TOKEN_ANNOTATION,
    TOKEN_KEY,
    child_names,
)
from specfleet_operator.kube.platform import Platform
from specfleet_operator.render.layout import LAYOUT
from specfleet_operator.render.merge import merge

GPU_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
_NATIVE_SIDECARS = {
    "sidecar.istio.io/nativeSidecar": "true",
    "config.alpha.linkerd.io/proxy-enable-native-sidecar": "true",
}
"""A mesh's proxy is then up before a download begins, and outlives a drain. Neither of these asks for a proxy."""
_NO_DEADLINE = 2**31 - 1
"""Kubernetes takes this as no progress deadline. Neither a load nor the wait for a node has a limit."""
_USER_ID = 65532
"""The user of our image. Other images run as it too, so that either runtime can write a model cache of the other's."""
_GROUP_ID = 65532
"""That user's group."""
_HOME = "/scratch"
_CACHE = "/cache"


def deployment_body(
    pod_labels: dict[str, str], template: Manifest, *, replicas: int, max_surge: int = 1, max_unavailable: int = 0
) -> Manifest:
    """A Deployment without its kind and metadata. By default, no pod stops before its successor is ready."""
    rolling_update = {"maxSurge": max_surge, "maxUnavailable": max_unavailable}
    return {
        "apiVersion": "apps/v1",
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": pod_labels},
            "strategy": {"type": "RollingUpdate", "rollingUpdate": rolling_update},
            "revisionHistoryLimit": 2,
            "progressDeadlineSeconds": _NO_DEADLINE,
            "template": template,
        },
    }


def base_template(
    pod_labels: dict[str, str],
    container: Manifest,
    *,
    resources: Manifest,
    rollout: Rollout,
    token: str,
    settings: str,
) -> Manifest:
    """A pod template that meets the restricted Pod Security profile.

    `container` gives the name, image, command, args, ports, first variables and any other probes of its only
    container. `settings` is a digest of the parts of the spec that the pod is made from. It names no user.
    """
    # A user other than root needs a home that it can write. torch asks for its name, which /etc/passwd may lack.
    user_env = literal_variables({"HOME": _HOME, "TMPDIR": _HOME, "USER": "specfleet", LOG_REQUESTS_ENV: "true"})
    shared = {
        "env": [*container.get("env", []), *user_env],
        "resources": resources,
        "lifecycle": {"preStop": {"sleep": {"seconds": pause_s(rollout)}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": SCRATCH_VOLUME, "mountPath": _HOME}, {"name": SHM_VOLUME, "mountPath": "/dev/shm"}],
    }
    return {
        "metadata": {
            "labels": pod_labels,
            "annotations": {
                TOKEN_ANNOTATION: digest(token),
                SETTINGS_ANNOTATION: settings,
                LAYOUT_ANNOTATION: LAYOUT,
                **_NATIVE_SIDECARS,
            },
        },
        "spec": {
            "containers": [probes() | container | shared],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": grace_period_s(rollout),
            "securityContext": {
                "seccompProfile": {"type": "RuntimeDefault"},
                "runAsNonRoot": True,
                "fsGroupChangePolicy": "OnRootMismatch",
            },
            "tolerations": [GPU_TOLERATION] if GPU in resources.get("limits", {}) else [],
            "volumes": [
                {"name": SCRATCH_VOLUME, "emptyDir": {}},
                # A container runtime's own /dev/shm has only 64 MiB.
                {"name": SHM_VOLUME, "emptyDir": {"medium": "Memory"}},
            ],
        },
    }


def user_overlay(platform: Platform) -> Manifest:
    """Names a user for an image that would run as root, unless admission picks one."""
    return {} if platform.assigns_ids else {"spec": {"securityContext": {"runAsUser": _USER_ID}}}


def with_groups(template: Manifest, platform: Platform) -> Manifest:
    """Adds the group ids that a finished template needs and lacks, unless admission picks them."""
    if platform.assigns_ids:
        return template
    pod = template["spec"]
    groups = {}
    if any("persistentVolumeClaim" in volume for volume in pod["volumes"]):
        groups["fsGroup"] = _GROUP_ID  # a new volume belongs to root
    if any("runAsUser" in each["securityContext"] for each in (pod, *pod["containers"])):
        groups["runAsGroup"] = _GROUP_ID  # a user that the image does not know would get root's group
    return merge(template, {"spec": {"securityContext": groups | pod["securityContext"]}})


def merge_all(template: Manifest, *overlays: Manifest) -> Manifest:
    return reduce(merge, overlays, template)


def container_resources(resources: Resources | None, gpus: int) -> Manifest:
    manifest = resources.to_manifest() if resources else {}
    if gpus:
        manifest["limits"] = manifest.get("limits", {}) | {GPU: gpus}
    return manifest


def pause_s(rollout: Rollout) -> int:
    """The pause before a pod is told to stop. Kubernetes before 1.33 refuses one of 0."""
    return max(1, seconds(rollout.unroute_delay))


def grace_period_s(rollout: Rollout) -> int:
    return pause_s(rollout) + seconds(rollout.drain_timeout)


def config_variable(name: str, variable: str, key: str, *, optional: bool = False) -> Manifest:
    """A variable that a pod reads, when it starts, from the ConfigMap of the resource `name`."""
    source = {"name": child_names(name)["ConfigMap"], "key": key} | ({"optional": True} if optional else {})
    return {"name": variable, "valueFrom": {"configMapKeyRef": source}}


def token_variables(name: str, spec: Spec) -> list[Manifest]:
    """The control token and any hub token, for a pod that loads a model."""
    return [secret_variable(CONTROL_TOKEN_ENV, child_names(name)["Secret"], TOKEN_KEY), *hub_token_variables(spec)]


def hub_token_variables(spec: Spec) -> list[Manifest]:
    return [secret_variable("HF_TOKEN", spec.hub_token_secret, HUB_TOKEN_KEY)] if spec.hub_token_secret else []


def api_key_variables(spec: Spec) -> list[Manifest]:
    return [secret_variable(API_KEY_ENV, spec.api_key_secret, API_KEY_ENV)] if spec.api_key_secret else []


def tracing_variables(spec: Spec) -> list[Manifest]:
    if not spec.tracing:
        return []
    return literal_variables(
        {
            TRACES_ENV: spec.tracing.endpoint,
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": str(spec.tracing.sample_ratio),
        }
    )


def env_overlay(container_name: str, variables: list[Manifest]) -> Manifest:
    """An overlay that adds these variables after those that the container has."""
    return {"spec": {"containers": [{"name": container_name, "env": variables}]}}


def model_cache_overlay(cache: ModelCache | None) -> Manifest:
    """Mounts the cache. The hub client locks each file that it downloads, so pods that start together fetch it once."""
    if cache is None:
        return {}
    volume: Manifest = {"persistentVolumeClaim": {"claimName": cache.claim_name}}
    if cache.host_path:
        volume = {"hostPath": {"path": cache.host_path, "type": "DirectoryOrCreate"}}
    container = {
        "name": ENGINE,
        # Not HF_HOME, which would also share a saved token.
        "env": literal_variables({"HF_HUB_CACHE": f"{_CACHE}/hub"}),
        "volumeMounts": [{"name": CACHE_VOLUME, "mountPath": _CACHE}],
    }
    return {"spec": {"containers": [container], "volumes": [{"name": CACHE_VOLUME} | volume]}}


def secret_variable(name: str, secret: str, key: str, *, optional: bool = False) -> Manifest:
    source = {"name": secret, "key": key} | ({"optional": True} if optional else {})
    return {"name": name, "valueFrom": {"secretKeyRef": source}}

"""Refuses a spec that would give its writer more than a restricted engine pod.

Everything that `podTemplate` may hold is listed here. Whatever is not, a field of a later Kubernetes too, is refused.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from specfleet_api.resource import COMPONENT_LABEL, GROUP, Spec
from specfleet_api.settings import STUCK_ENV
from specfleet_operator.kube.names import CACHE_VOLUME, ENGINE, SCRATCH_VOLUME, SHM_VOLUME
from specfleet_operator.observe.snapshot import Stall
from specfleet_operator.render.merge import without_nulls
from specfleet_operator.validation.allowlist import Allowed
from specfleet_operator.validation.schema import TEXT, Check, Value, all_of, list_of, map_of, object_of

# Others can run code (LD_PRELOAD, PYTHONPATH, CC), send the hub token away (HF_ENDPOINT, SSL_CERT_FILE)
# or take devices (NVIDIA_VISIBLE_DEVICES).
ENV = (
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy", "TZ", "LANG", "LC_ALL"),
    *("HF_HUB_OFFLINE", "HF_HUB_DISABLE_*", "HF_HUB_*_TIMEOUT", "HF_HUB_VERBOSITY", "HF_XET_HIGH_PERFORMANCE"),
    *("*_NUM_THREADS", "OMP_PROC_BIND", "OMP_PLACES", "OMP_WAIT_POLICY", "TOKENIZERS_PARALLELISM"),
    *("PYTORCH_*ALLOC_CONF", "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING", "NCCL_DEBUG", "TRANSFORMERS_VERBOSITY"),
    STUCK_ENV,
)
# Runtimes and webhooks read labels and annotations, with or without a prefix, and add containers, Secrets, cloud
# identities, networks and devices for them.
LABELS = ("app", "version", "team", "owner", "environment", "app.kubernetes.io/*")
ANNOTATIONS = (
    "prometheus.io/*",
    "checksum/*",
    "kubectl.kubernetes.io/restartedAt",
    "cluster-autoscaler.kubernetes.io/safe-to-evict",
    "karpenter.sh/do-not-disrupt",
)
RUNTIME_CLASSES = ("nvidia",)
# Mounting a claim hands its files to the pod's group. Whoever makes a claim offers it by giving it such a name.
CLAIMS = ("models", "models-*", "*-models", "model-cache", "*-model-cache")
# A mount elsewhere could cover the engine's code with a downloaded file.
MOUNT_ROOTS = ("/mnt", "/models", "/data")
_OUR_LABELS = (f"{GROUP}/*", COMPONENT_LABEL, "pod-template-hash")
_OUR_ENV = ("SPECFLEET_*", "HF_TOKEN")
_SECRETS = "a Secret reaches a pod only through hubTokenSecret and apiKeySecret"
_INSTEAD = {
    "image": "use spec.image",
    "resources": "use spec.resources",
    "terminationGracePeriodSeconds": "use spec.rollout.drainTimeout",
    "nodeName": "use nodeSelector",
    "serviceAccount": "use serviceAccountName",
    **dict.fromkeys(("command", "args"), "the engine's settings are fields of the spec"),
    **dict.fromkeys(("initContainers", "ephemeralContainers"), "a pod runs only the engine"),
    **dict.fromkeys(("secret", "secretKeyRef", "envFrom", "projected", "csi"), _SECRETS),
}
_SHOWN = 5


def check_spec(spec: Spec, allowed: Allowed) -> None:
    """Raises `Stall`."""
    cache = spec.model_cache
    if cache and cache.host_path:
        _refuse("HostPathNotAllowed", _host_path(allowed)("modelCache.hostPath", cache.host_path))
    if cache and cache.claim_name:
        _refuse("ClaimNotAllowed", _claim(allowed)("modelCache.claimName", cache.claim_name))
    for path, owner in (("podTemplate", spec), ("draft.pool.podTemplate", spec.pool)):
        if owner and owner.pod_template:
            template = without_nulls(owner.pod_template)
            _refuse("PodTemplateNotAllowed", _template(allowed, template)(path, template))


def _refuse(reason: str, found: Iterator[str]) -> None:
    if problems := [problem[:400] for problem in found]:
        more = [f"and {len(problems) - _SHOWN} more"] if len(problems) > _SHOWN else []
        raise Stall(reason, ". ".join([*problems[:_SHOWN], *more]))


def _template(allowed: Allowed, template: Mapping[str, Any]) -> Check:
    pod = template.get("spec")
    has_account = isinstance(pod, dict) and _matches(pod.get("serviceAccountName"), allowed.service_accounts)
    label = all_of(
        Value(lambda key: not _matches(key, _OUR_LABELS), "is a label that the operator sets"),
        _listed("Labels", *LABELS, *allowed.labels),
    )
    annotation = all_of(
        Value(lambda key: not key.startswith(f"{GROUP}/"), "is the operator's"),
        _listed("Annotations", *ANNOTATIONS, *allowed.annotations),
    )
    priority = Value(lambda name: not _matches(name, ["system-*"]), "is kept for the cluster's own pods")
    identity = _object(**_IDENTITY, fsGroup=_NOT_ROOT, supplementalGroups=list_of(_NOT_ROOT), fsGroupChangePolicy=TEXT)
    spec = _object(
        **dict.fromkeys(("nodeSelector", "affinity", "topologySpreadConstraints"), _anything),
        **dict.fromkeys(("schedulerName", "dnsPolicy", "dnsConfig", "hostAliases"), _anything),
        **dict.fromkeys(("hostNetwork", "hostPID", "hostIPC"), _only(False)),
        tolerations=list_of(_anything),
        runtimeClassName=_listed("RuntimeClasses", *RUNTIME_CLASSES, *allowed.runtime_classes),
        priorityClassName=all_of(priority, _listed("PriorityClasses", *allowed.priority_classes)),
        imagePullSecrets=list_of(_object(name=_listed("PullSecrets", *allowed.pull_secrets))),
        serviceAccountName=_listed("ServiceAccounts", "default", *allowed.service_accounts),
        automountServiceAccountToken=_anything if has_account else _only(False),
        securityContext=identity,
        volumes=list_of(_volume(allowed), key="name"),
        containers=list_of(_container(allowed), key="name", default=ENGINE),
    )
    return _object(metadata=_object(labels=map_of(label), annotations=map_of(annotation)), spec=spec)


def _volume(allowed: Allowed) -> Check:
    fields = _object(
        name=TEXT,
        emptyDir=_anything,
        configMap=_object(name=_config_map(allowed), **dict.fromkeys(("items", "defaultMode", "optional"), _anything)),
        persistentVolumeClaim=_object(claimName=_claim(allowed), readOnly=_anything),
        hostPath=_object(path=_host_path(allowed), type=TEXT),
    )

    def one_source(path: str, volume: Any) -> Iterator[str]:
        """A volume with the name of one of ours is merged into it, and keeps our source."""
        name, sources = volume.get("name"), volume.keys() - {"name"}
        if name == CACHE_VOLUME:
            yield f"{path}: the volume {name} is the operator's; use spec.modelCache, or another name"
        elif name in (SCRATCH_VOLUME, SHM_VOLUME) and sources - {"emptyDir"}:
            yield f"{path}: the volume {name} is the operator's and stays an emptyDir; use another name"
        elif len(sources) > 1:
            yield f"{path} may have only one source, and has {' and '.join(sorted(sources))}"

    return all_of(fields, one_source)


def _container(allowed: Allowed) -> Check:
    name = all_of(
        Value(lambda name: name == STUCK_ENV or not _matches(name, _OUR_ENV), f"is set by the operator; {_SECRETS}"),
        _listed("Env", *ENV, *allowed.env),
    )
    key = _object(name=_config_map(allowed), key=TEXT, optional=_anything)
    variable = _object(name=name, value=TEXT, valueFrom=_object(fieldRef=_anything, configMapKeyRef=key))
    place = Value(
        lambda path: any(f"{path}/".startswith(f"{root}/") for root in MOUNT_ROOTS),
        f"is not under {', '.join(MOUNT_ROOTS)}",
    )
    mount = _object(name=TEXT, mountPath=all_of(_PLAIN_PATH, place), subPath=TEXT, readOnly=_anything)
    timing = ("initialDelaySeconds", "periodSeconds", "timeoutSeconds", "failureThreshold")
    return _object(
        name=Value(lambda name: name == ENGINE, f"is another container; a pod runs only the one named {ENGINE}"),
        env=list_of(variable, key="name"),
        volumeMounts=list_of(mount, key="mountPath"),
        imagePullPolicy=TEXT,
        **dict.fromkeys(
            ("startupProbe", "livenessProbe", "readinessProbe"), _object(**dict.fromkeys(timing, _anything))
        ),
        securityContext=_object(
            **_IDENTITY,
            readOnlyRootFilesystem=_anything,
            privileged=_only(False),
            allowPrivilegeEscalation=_only(False),
            capabilities=_object(drop=_only(["ALL"])),
        ),
    )


def _host_path(allowed: Allowed) -> Check:
    patterns = [pattern.rstrip("/") for pattern in allowed.host_paths]
    listed = Value(lambda path: _matches(path.rstrip("/"), patterns), _off_list("HostPaths"))
    return all_of(_PLAIN_PATH, listed)


def _claim(allowed: Allowed) -> Check:
    complaint = f"is not named as a store of models ({', '.join(CLAIMS)}) and {_off_list('Claims')}"
    return Value(lambda name: _matches(name, (*CLAIMS, *allowed.claims)), complaint)


def _config_map(allowed: Allowed) -> Check:
    """An engine's error can quote a variable or a file, and the status then shows it."""
    return _listed("ConfigMaps", *allowed.config_maps)


def _listed(kind: str, *patterns: str) -> Check:
    return Value(lambda name: _matches(name, patterns), _off_list(kind))


def _off_list(kind: str) -> str:
    return f"is not on the operator's allow-list; remove it, or have it added to the chart's engine.allowed{kind}"


def _matches(text: object, patterns: Sequence[str]) -> bool:
    return isinstance(text, str) and any(fnmatchcase(text, pattern) for pattern in patterns)


def _anything(path: str, value: Any) -> Iterator[str]:
    """For what grants nothing. The API server checks its form."""
    return iter(())


def _only(wanted: object) -> Check:
    return Value(lambda value: value == wanted, f"would grant a privilege; it may only be {json.dumps(wanted)}")


def _object(**fields: Check) -> Check:
    return object_of(fields, _INSTEAD)


_NOT_ROOT = Value(lambda value: type(value) is int and value > 0, "must be a number above 0, which is root")
# A pattern's * would match .. too.
_PLAIN_PATH = Value(
    lambda path: _matches(path, ["/?*"]) and not {"", ".", ".."} & {*path.removesuffix("/").split("/")[1:]},
    "must be an absolute path without //, . or ..",
)
_IDENTITY: dict[str, Check] = {
    "runAsUser": _NOT_ROOT,
    "runAsGroup": _NOT_ROOT,
    "runAsNonRoot": _only(True),
    "seccompProfile": _only({"type": "RuntimeDefault"}),
}

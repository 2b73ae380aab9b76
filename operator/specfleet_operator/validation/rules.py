"""The rules for single values in `podTemplate` and `modelCache`, as pydantic types.

Each validator gets the operator's `Allowlist` as its context, and raises a ValueError that reads on from the value.
"""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo

from specfleet_api.kube.labels import COMPONENT_LABEL
from specfleet_api.resource import GROUP
from specfleet_api.settings import STUCK_ENV
from specfleet_operator.kube.names import ENGINE, STORE_VOLUME
from specfleet_operator.validation.allowlist import Allowlist

ENV = (
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy", "TZ", "LANG", "LC_ALL"),
    *("HF_HUB_OFFLINE", "HF_HUB_DISABLE_*", "HF_HUB_*_TIMEOUT", "HF_HUB_VERBOSITY", "HF_XET_HIGH_PERFORMANCE"),
    *("*_NUM_THREADS", "OMP_PROC_BIND", "OMP_PLACES", "OMP_WAIT_POLICY", "TOKENIZERS_PARALLELISM"),
    *("PYTORCH_*ALLOC_CONF", "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING", "NCCL_DEBUG", "TRANSFORMERS_VERBOSITY"),
    *("VLLM_LOGGING_LEVEL", "VLLM_BATCH_INVARIANT", "VLLM_ENABLE_CUDA_COMPATIBILITY", "VLLM_CPU_OMP_THREADS_BIND"),
    STUCK_ENV,
)
"""The variables that any template may set. Others can run code (LD_PRELOAD, PYTHONPATH, CC, VLLM_PLUGINS), send the
hub token away (HF_ENDPOINT, SSL_CERT_FILE), open routes (VLLM_SERVER_DEV_MODE) or take devices
(NVIDIA_VISIBLE_DEVICES)."""
LABELS = ("app", "version", "team", "owner", "environment", "app.kubernetes.io/*")
"""The labels that any template may set. Container runtimes and admission webhooks read others, with or without a
prefix, and add containers, Secrets, cloud identities, networks and devices for them."""
ANNOTATIONS = (
    "prometheus.io/*",
    "checksum/*",
    "kubectl.kubernetes.io/restartedAt",
    "cluster-autoscaler.kubernetes.io/safe-to-evict",
    "karpenter.sh/do-not-disrupt",
)
"""The annotations that any template may set, limited for the same reason."""
RUNTIME_CLASSES = ("nvidia",)
CLAIMS = ("models", "models-*", "*-models", "model-cache", "*-model-cache")
"""Mounting a claim hands its files to the pod's group. Whoever makes a claim offers it by giving it such a name."""
STORE_CLAIMS = ("drafts", "drafts-*", "*-drafts")
"""Likewise for a learning store. No `podTemplate` may mount one, since it holds other resources' samples too."""
MOUNT_ROOTS = ("/mnt", "/models", "/data")
"""A mount elsewhere could cover the engine's code with a downloaded file."""
SECRETS_RULE = "a Secret reaches a pod only through hubTokenSecret, apiKeySecret and storageSecret"
_OPERATOR_LABELS = (f"{GROUP}/*", COMPONENT_LABEL, "pod-template-hash")
_OPERATOR_ENV = ("SPECFLEET_*", "HF_TOKEN")


def matches(text: object, patterns: Sequence[str]) -> bool:
    return isinstance(text, str) and any(fnmatchcase(text, pattern) for pattern in patterns)


def allowlist_of(info: ValidationInfo) -> Allowlist:
    assert isinstance(info.context, Allowlist)
    return info.context


def require_equal(wanted: object, value: object) -> object:
    if value != wanted:
        raise ValueError(f"would grant a privilege; it may only be {json.dumps(wanted)}")
    return value


def _not_listed(list_name: str) -> str:
    chart_value = "engine.allowed" + list_name.title().replace("_", "")
    return f"is not on the operator's allow-list; remove it, or have it added to the chart's {chart_value}"


def _listed(list_name: str, *always_allowed: str) -> AfterValidator:
    """Takes a name that matches `always_allowed`, or the field `list_name` of the allow-list."""

    def validate(name: object, info: ValidationInfo) -> object:
        if not matches(name, (*always_allowed, *getattr(allowlist_of(info), list_name))):
            raise ValueError(_not_listed(list_name))
        return name

    return AfterValidator(validate)


def _not_reserved(patterns: Sequence[str], complaint: str) -> AfterValidator:
    """Refuses a name that no allow-list can open."""

    def validate(name: object) -> object:
        if matches(name, patterns):
            raise ValueError(complaint)
        return name

    return AfterValidator(validate)


def _not_operator_variable(name: object) -> object:
    if name != STUCK_ENV and matches(name, _OPERATOR_ENV):
        raise ValueError(f"is set by the operator; {SECRETS_RULE}")
    return name


def _engine_container(name: object) -> object:
    if name != ENGINE:
        raise ValueError(f"is another container; a pod runs only the one named {ENGINE}")
    return name


def _not_root(identity: object) -> object:
    if type(identity) is not int or identity <= 0:
        raise ValueError("must be a number above 0, which is root")
    return identity


def _plain_path(path: Any) -> Any:
    """Comes before any match with a pattern, whose `*` would match `..` too."""
    if not matches(path, ["/?*"]) or {"", ".", ".."} & set(path.removesuffix("/").split("/")[1:]):
        raise ValueError("must be an absolute path without //, . or ..")
    return path


def _under_mount_root(path: str) -> str:
    if not any(f"{path}/".startswith(f"{root}/") for root in MOUNT_ROOTS):
        raise ValueError(f"is not under {', '.join(MOUNT_ROOTS)}")
    return path


def _listed_host_path(path: str, info: ValidationInfo) -> str:
    if not matches(path.rstrip("/"), [pattern.rstrip("/") for pattern in allowlist_of(info).host_paths]):
        raise ValueError(_not_listed("host_paths"))
    return path


def _listed_claim(contents: str, patterns: Sequence[str]) -> AfterValidator:
    def validate(name: object, info: ValidationInfo) -> object:
        if not matches(name, (*patterns, *allowlist_of(info).claims)):
            raise ValueError(
                f"is not named as a store of {contents} ({', '.join(patterns)}) and {_not_listed('claims')}"
            )
        return name

    return AfterValidator(validate)


# These take Any, so that a value of the wrong type gets the rule's own message, which names the remedy.
LabelKey = Annotated[
    Any, _not_reserved(_OPERATOR_LABELS, "is a label that the operator sets"), _listed("labels", *LABELS)
]
AnnotationKey = Annotated[Any, _not_reserved([f"{GROUP}/*"], "is the operator's"), _listed("annotations", *ANNOTATIONS)]
VariableName = Annotated[Any, AfterValidator(_not_operator_variable), _listed("env", *ENV)]
ContainerName = Annotated[Any, AfterValidator(_engine_container)]
RuntimeClassName = Annotated[Any, _listed("runtime_classes", *RUNTIME_CLASSES)]
PriorityClassName = Annotated[
    Any, _not_reserved(["system-*"], "is kept for the cluster's own pods"), _listed("priority_classes")
]
PullSecretName = Annotated[Any, _listed("pull_secrets")]
ServiceAccountName = Annotated[Any, _listed("service_accounts", "default")]
ConfigMapName = Annotated[Any, _listed("config_maps")]
"""None is open by default: an engine's error can quote a variable or a file, and the status then shows it."""
ClaimName = Annotated[Any, _listed_claim("models", CLAIMS)]
StoreClaimName = Annotated[
    Any,
    _not_reserved(CLAIMS, "is named as a store of models, which any resource may mount whole"),
    _listed_claim("drafts", STORE_CLAIMS),
]
MountName = Annotated[
    str | None, _not_reserved([STORE_VOLUME], "is the operator's, and holds other resources' samples too")
]
HostPath = Annotated[Any, AfterValidator(_plain_path), AfterValidator(_listed_host_path)]
MountPath = Annotated[Any, AfterValidator(_plain_path), AfterValidator(_under_mount_root)]
NonRootId = Annotated[Any, AfterValidator(_not_root)]
OnlyFalse = Annotated[Any, AfterValidator(partial(require_equal, False))]
OnlyTrue = Annotated[Any, AfterValidator(partial(require_equal, True))]
OnlyDefaultSeccomp = Annotated[Any, AfterValidator(partial(require_equal, {"type": "RuntimeDefault"}))]
OnlyAllCapabilities = Annotated[Any, AfterValidator(partial(require_equal, ["ALL"]))]

"""The names, labels and annotations of the objects that a resource owns: its children."""

from specfleet_api.kube.labels import COMPONENT_LABEL, DEPLOYMENT_LABEL, RUNTIME_LABEL
from specfleet_api.resource import GROUP, RuntimeName, Spec
from specfleet_operator.kube.manifests import Manifest, digest

# The values of the component label.
ENGINE = "engine"
GATEWAY = "gateway"
DRAFT = "draft"
PLAIN = "plain"
"""Only on the Deployment of the engines that run without their draft. Its pods are labelled as engines."""
TRIAL = "trial"
"""Likewise, only on the Deployment of the extra replica that runs a draft on trial."""
CANARY = "canary"
"""Likewise, only on the Deployment of the pods that try a new revision of the target."""
TRAINER = "trainer"

PDB = "PodDisruptionBudget"
PODS_SERVICE = "pods/Service"
"""The `child_key` of the headless Service over the pods of every component."""
PLAIN_DEPLOYMENT = f"{PLAIN}/Deployment"
"""The `child_key` of the Deployment of the engines that run without their draft."""
UNLOADED_LABELS = {f"{GROUP}/draft": "unloaded"}
"""On the pods of that Deployment."""
TRIAL_DEPLOYMENT = f"{TRIAL}/Deployment"
TRIAL_LABELS = {f"{GROUP}/draft": "trial"}
"""On the pods of that Deployment."""
CANARY_DEPLOYMENT = f"{CANARY}/Deployment"
TRAINER_JOB = f"{TRAINER}/Job"
TOKEN_KEY = "token"
"""The key of the control token in the Secret."""
POLICY_KEY = "policy"
"""The key, in the ConfigMap, of the policy that a new pod starts with."""
CANARY_POLICY_KEY = "policy.canary"
"""Likewise for a pod of a new revision, which has its own limit on bits per byte."""
MODEL_KEY = "model"
"""The key, in the ConfigMap, of the target's name."""
ADAPTERS_KEY_PREFIX = "adapters."
"""Starts each key, in the ConfigMap, of the adapters that a new pod of one target starts with."""
MODEL_VARIABLE = "SPECFLEET_MODEL"
"""Holds that name in a gateway's pod, so that a new target does not change the gateway's template."""
LEARNED_FLAG = "--learned-draft"
"""Names the version that an engine starts with, on a runtime that cannot swap drafts."""

# The volumes that the operator adds to a pod.
SCRATCH_VOLUME = "scratch"
SHM_VOLUME = "shm"
CACHE_VOLUME = "model-cache"
STORE_VOLUME = "specfleet-store"
PLUGIN_VOLUME = "specfleet-plugin"
PLUGIN_FOLDER = "/opt/specfleet"
"""Where that volume is mounted. It holds the files that a runtime's image lacks."""
PLUGIN = "plugin"
"""The component of the ConfigMap behind that volume."""
PLUGIN_CONFIG_MAP = f"{PLUGIN}/ConfigMap"
"""Its `child_key`."""

RENDERED_ANNOTATION = f"{GROUP}/rendered"
"""On every child: a digest of the manifest last applied. It tells a change of ours from somebody else's."""
CHILDREN_ANNOTATION = f"{GROUP}/children"
"""On the engines' Deployment, which is applied last: the `child_key` of each child that was applied with it."""
APPLIED_SPEC_ANNOTATION = f"{GROUP}/applied-spec"
"""On the engines' Deployment: the fields of the spec that belong to its revision, as JSON."""
SETTINGS_ANNOTATION = f"{GROUP}/settings"
"""On a pod: a digest of the parts of the spec that it was made from."""
LAYOUT_ANNOTATION = f"{GROUP}/layout"
"""On a pod: the version of its template's shape."""
TOKEN_ANNOTATION = f"{GROUP}/token-digest"
"""On a pod, which reads its control token once, so that a new token must change the template."""
DRAFT_ANNOTATION = f"{GROUP}/draft"
"""On an engine pod: a change replaces the pods that cannot take a new draft while they serve."""
STORE_ANNOTATION = f"{GROUP}/store"
"""On an engine pod of a resource that learns: a digest of what it takes from the store, which no spec says."""
TASK_ANNOTATION = f"{GROUP}/task"
"""On the trainer Job: the id of its task."""
IMAGE_ANNOTATION = f"{GROUP}/image"
"""On the gateway's Deployment: the image last applied, which is put back if somebody edits the template."""
KEPT_ANNOTATION = f"{GROUP}/kept"
"""On a Deployment that keeps a template of an earlier layout: a digest of that template and of its spec."""

# Only for replicas of several pods.
LEADER_LABEL = f"{GROUP}/leader"
"""On a worker: its leader's uid."""
NODES_ANNOTATION = f"{GROUP}/nodes"
"""On a leader and its workers: the number of pods in the group."""
PLACEMENT_GATE = f"{GROUP}/placement"
"""The scheduling gate that holds a leader back until it is its group's turn."""


def child_names(name: str) -> dict[str, str]:
    """The names of the engines' objects by kind, in the order of applying.

    A pod cannot start before its Secret and ConfigMap exist.
    """
    return {
        "Secret": f"{name}-control",
        "ConfigMap": f"{name}-policy",
        "Service": name,
        # A Service's name has at most 63 characters, and this one must not be that of another resource.
        PODS_SERVICE: f"{name[:49]}-pods-{digest(name)[:8]}",
        PDB: f"{name}-{ENGINE}",
        "Deployment": name,
    }


def component_child_names(name: str, component: str) -> dict[str, str]:
    """The names of an optional component's objects, by `child_key`."""
    if component == TRAINER:
        # A Job's name is also a label's value, which has at most 63 characters.
        return {TRAINER_JOB: f"{name}-{TRAINER}" if len(name) <= 55 else f"{name[:46]}-{digest(name)[:8]}-{TRAINER}"}
    other_kinds = {GATEWAY: ("ServiceAccount", "Role", "RoleBinding", PDB, "Deployment"), PLUGIN: ("ConfigMap",)}
    return {f"{component}/{kind}": f"{name}-{component}" for kind in other_kinds.get(component, ("Deployment",))}


def optional_components(spec: Spec) -> list[str]:
    """The components that the spec asks for beside the engines."""
    wanted = {GATEWAY: spec.gateway, DRAFT: spec.pool, PLUGIN: spec.runtime is RuntimeName.VLLM}
    return [component for component in wanted if wanted[component]]


def child_key(child: Manifest) -> str:
    """Identifies a child within its resource: `Deployment` for the engines', `gateway/Deployment` for the gateway's."""
    component = child["metadata"].get("labels", {}).get(COMPONENT_LABEL, ENGINE)
    return str(child["kind"]) if component == ENGINE else f"{component}/{child['kind']}"


def kind_of(key: str) -> str:
    """The kind in a `child_key`."""
    return key.rpartition("/")[2]


def labels(name: str, component: str = ENGINE) -> dict[str, str]:
    return {DEPLOYMENT_LABEL: name, COMPONENT_LABEL: component}


def runtime_labels(runtime: RuntimeName) -> dict[str, str]:
    """The labels from which `RuntimeName.of_pod` reads a pod's runtime. They are in no selector."""
    return {} if runtime is RuntimeName.SPECFLEET else {RUNTIME_LABEL: runtime.label}


def selector(name: str, component: str = ENGINE) -> str:
    return ",".join(f"{key}={value}" for key, value in labels(name, component).items())

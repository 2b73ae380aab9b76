"""Builds the trainer Job, which runs one round of training or one sync of the store."""

from specfleet_api.resource import GROUP, Learning, Rollout, Spec, SpeculativeDeployment
from specfleet_api.settings import EXIT_CANNOT_START, DraftQuantization
from specfleet_operator.kube.containers import literal_variables, probes
from specfleet_operator.kube.manifests import Manifest, escape_variables
from specfleet_operator.kube.names import ENGINE, TASK_ANNOTATION, TRAINER, labels
from specfleet_operator.kube.platform import Platform
from specfleet_operator.policy.draft_swap import target_key
from specfleet_operator.policy.learning_state import LearningState, Task
from specfleet_operator.policy.store_sync import kept_versions
from specfleet_operator.render.merge import pod_template_overlay
from specfleet_operator.render.parts import (
    GPU_TOLERATION,
    base_template,
    container_resources,
    env_overlay,
    hub_token_variables,
    merge_all,
    model_cache_overlay,
    with_groups,
)
from specfleet_operator.render.requests import SYNC_REQUESTS, trainer_requests, with_default_requests
from specfleet_operator.render.store import (
    storage_secret_overlay,
    store_overlay,
    store_root,
    target_folder,
    without_node_identity,
)
from specfleet_operator.runtimes.base import Capability
from specfleet_operator.runtimes.registry import RUNTIMES
from specfleet_operator.runtimes.specfleet import thread_variables
from specfleet_store.drafts import DRAFTS

ROUND_LIMIT_S = 24 * 3600
SYNC_LIMIT_S = 3600
_ROUNDS_OF_TOKENS = 2
"""A round trains on at most this many times `roundTokens`, which bounds its time."""
_STOPPING = Rollout(drain_timeout="30s")
_SERVER_FIELDS = (*probes(), "lifecycle")
_NEVER_READY = {"conditionType": f"{GROUP}/serves"}
"""Nothing sets this condition. A user's Service may select a `podTemplate`'s labels, and must skip this pod."""
_FAILURE_RULES = [
    {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [EXIT_CANNOT_START]}},
]


def trainer_job(deployment: SpeculativeDeployment, learning: LearningState, image: str, platform: Platform) -> Manifest:
    """The Job's body for `learning.task`. Its pod follows the same rules as an engine's."""
    name = deployment.metadata.name
    spec = deployment.spec
    settings = spec.learning
    task = learning.task
    assert settings and task
    is_round = task.version is not None
    device = settings.device or spec.device
    if is_round:
        command = "learn"
        args = _learn_args(deployment, settings, learning, task)
        wanted = container_resources(settings.resources, gpus=int(device == "cuda"))
        resources = with_default_requests(wanted, trainer_requests(spec, device))
    else:
        command = "sync-store"
        args = _sync_args(deployment, settings, learning)
        resources = container_resources(settings.resources, gpus=0) | {"requests": SYNC_REQUESTS}
    container = {
        "name": ENGINE,  # so that one `podTemplate` fits both the engines and the trainer
        "image": image,
        "command": ["specfleet", command],
        "args": [*map(escape_variables, args), "--report=/dev/termination-log"],
        "env": hub_token_variables(spec) if is_round else [],
    }
    template = merge_all(
        base_template(labels(name, TRAINER), container, resources=resources, rollout=_STOPPING, token="", settings=""),
        # The engines' template may hold it to their nodes, even where it needs no GPU.
        {"spec": {"restartPolicy": "Never", "tolerations": [GPU_TOLERATION] if spec.device == "cuda" else []}},
        {"spec": {"readinessGates": [_NEVER_READY]}},
        env_overlay(ENGINE, literal_variables(thread_variables(resources))),
        store_overlay(name, spec),
        storage_secret_overlay(spec),
        without_node_identity(),  # it asks that client whether a draft in a bucket is a learned one
        model_cache_overlay(spec.model_cache),
        pod_template_overlay(spec.pod_template if settings.pod_template is None else settings.pod_template),
    )
    # Last, since a `podTemplate` that is shared with the engines may tune their probes.
    (merged,) = template["spec"]["containers"]
    template["spec"]["containers"] = [{key: value for key, value in merged.items() if key not in _SERVER_FIELDS}]
    return {
        "apiVersion": "batch/v1",
        "metadata": {"annotations": {TASK_ANNOTATION: task.id}},
        "spec": {
            "template": with_groups(template, platform),
            "backoffLimit": 3,
            "podFailurePolicy": {"rules": _FAILURE_RULES},
            "activeDeadlineSeconds": ROUND_LIMIT_S if is_round else SYNC_LIMIT_S,
        },
    }


def _learn_args(
    deployment: SpeculativeDeployment, settings: Learning, learning: LearningState, task: Task
) -> list[str]:
    spec = deployment.spec
    base = learning.base
    assert base and task.version
    folder = target_folder(deployment.metadata.namespace, deployment.metadata.name, spec)
    flags = {
        "draft": f"{folder}/{DRAFTS}/{learning.name_of(task.parent)}" if task.parent else base.model,
        "draft-revision": None if task.parent else base.revision,
        "draft-quantization": _served_format(spec, base.quantization),
        "device": settings.device or spec.device,
        "out": f"{folder}/{DRAFTS}/{learning.name_of(task.version)}",
        "max-tokens": _ROUNDS_OF_TOKENS * settings.round_tokens,
    }
    return [folder, *(f"--{flag}={value}" for flag, value in flags.items() if value), "--reuse"]


def _served_format(spec: Spec, quantization: DraftQuantization) -> DraftQuantization:
    rounds_by_default = Capability.QUANTISES_DRAFT in RUNTIMES[spec.runtime].capabilities
    return quantization if rounds_by_default or quantization is not DraftQuantization.AUTO else DraftQuantization.NONE


def _sync_args(deployment: SpeculativeDeployment, settings: Learning, learning: LearningState) -> list[str]:
    return [
        store_root(deployment.metadata.namespace, deployment.metadata.name, settings),
        f"--target={target_key(deployment.spec)}",
        f"--lineage={learning.lineage}",
        f"--discard={settings.discard}",
        f"--retention={settings.retention}",
        f"--max-size={settings.max_size}",
        *([f"--promoted={learning.promoted}"] if learning.adopted else []),
        *(f"--keep={version}" for version in kept_versions(settings, learning)),
    ]

"""Builds the engines' pod template.

Upgrading the operator must restart no pod, so `pod_settings` of an existing spec must never change. The template may,
with a new `LAYOUT`; see `layout.py`.
"""

from specfleet_api.kube.labels import LEADER, ROLE_LABEL, SERVED_NAME_ANNOTATION
from specfleet_api.policy import POLICY_ENV
from specfleet_api.resource import Spec
from specfleet_operator.kube.manifests import Manifest, digest
from specfleet_operator.kube.names import (
    ENGINE,
    NODES_ANNOTATION,
    PLACEMENT_GATE,
    POLICY_KEY,
    labels,
    runtime_labels,
)
from specfleet_operator.kube.platform import Platform
from specfleet_operator.policy.draft_swap import target_key
from specfleet_operator.policy.state import SwapState
from specfleet_operator.render.adapters import adapter_variables
from specfleet_operator.render.merge import pod_template_overlay
from specfleet_operator.render.parts import (
    api_key_variables,
    base_template,
    config_variable,
    container_resources,
    env_overlay,
    grace_period_s,
    merge_all,
    model_cache_overlay,
    pause_s,
    token_variables,
    tracing_variables,
    user_overlay,
    with_groups,
)
from specfleet_operator.render.plugin import plugin_overlay
from specfleet_operator.render.requests import engine_requests, with_default_requests
from specfleet_operator.render.store import EngineStore, storage_secret_overlay, store_overlay
from specfleet_operator.runtimes.registry import RUNTIMES
from specfleet_operator.runtimes.specfleet import (
    DRAFT_VARIABLES,
    draft_flags,
    engine_settings,
)

_OPTIONAL_POD_FIELDS = {"api_key_secret", "model_cache", "pod_template", "tracing"}
"""These enter the settings digest only when they are set. A new field belongs here, so that digests stay the same."""
_CAPTURE_FIELDS = {"store", "sample_ratio", "retention", "max_size"}
_UNRECORDED_PAUSE_S = 3
"""Likewise, the pause before a stop enters the digest only when it is not this."""


def pod_settings(spec: Spec, applied: str = "") -> str:
    """A digest of the parts of a spec whose change replaces the pods. `applied` is the last one.

    Running pods of several ranks may have their draft in their template. They keep that digest while it holds.
    """
    if spec.swappable and spec.target.tensor_parallel > 1:
        with_draft = _settings_digest(spec, engine_settings(spec, spec.swappable).to_args())
        if applied == with_draft:
            return applied
    return _settings_digest(spec, RUNTIMES[spec.runtime].settings(spec))


def _settings_digest(spec: Spec, start: object) -> str:
    resources = container_resources(spec.resources, _gpus_per_pod(spec))
    settings = [start, resources, spec.image, spec.hub_token_secret, grace_period_s(spec.rollout)]
    optional = spec.model_dump(mode="json", include=_OPTIONAL_POD_FIELDS, exclude_none=True)
    optional = {name: value for name, value in optional.items() if value}
    if pause_s(spec.rollout) != _UNRECORDED_PAUSE_S:
        optional["pause_s"] = pause_s(spec.rollout)
    if spec.learning:
        optional["capture"] = [spec.learning.model_dump(mode="json", include=_CAPTURE_FIELDS), spec.storage_secret]
    elif spec.storage_secret:
        optional["storage_secret"] = spec.storage_secret
    return digest([*settings, optional] if optional else settings)


def draft_config(spec: Spec, swap: SwapState) -> dict[str, str]:
    """The ConfigMap's entries that name the draft to start with, for each target that a pod may still run."""
    drafts = {target_key(spec): spec.swappable} if spec.swappable else {}
    drafts |= dict(swap.starts)
    return {
        f"{variable}.{target}": flag
        for target, draft in drafts.items()
        for variable, flag in zip(DRAFT_VARIABLES, draft_flags(draft), strict=True)
    }


def engine_template(
    name: str,
    spec: Spec,
    image: str,
    token: str,
    *,
    platform: Platform,
    with_draft: bool = True,
    store: EngineStore | None = None,
    applied_settings: str = "",
) -> Manifest:
    """`spec` must have passed `check_spec`."""
    runtime = RUNTIMES[spec.runtime]
    store_args = store.args(spec.learning) if store and spec.learning else []
    container = {
        "name": ENGINE,
        "image": image,
        "env": [config_variable(name, POLICY_ENV, POLICY_KEY), *token_variables(name, spec)],
        **runtime.container(name, spec, with_draft=with_draft, store_args=store_args),
    }
    resources = with_default_requests(container_resources(spec.resources, _gpus_per_pod(spec)), engine_requests(spec))
    template = merge_all(
        base_template(
            labels(name) | runtime_labels(spec.runtime),
            container,
            resources=resources,
            rollout=spec.rollout,
            token=token,
            settings=pod_settings(spec, applied_settings),
        ),
        env_overlay(ENGINE, runtime.variables(spec, resources)),
        plugin_overlay(name, runtime.files()),
        user_overlay(platform) if runtime.image_runs_as_root else {},
        env_overlay(ENGINE, [*tracing_variables(spec), *_draft_variables(name, spec), *adapter_variables(name, spec)]),
        model_cache_overlay(spec.model_cache),
        env_overlay(ENGINE, api_key_variables(spec)),
        store_overlay(name, spec) if store else {},
        storage_secret_overlay(spec),
        _served_name_overlay(spec),
        _leader_overlay(spec),
        pod_template_overlay(spec.pod_template),
    )
    return with_groups(template, platform)


def _draft_variables(name: str, spec: Spec) -> list[Manifest]:
    if not spec.swappable:
        return []
    return [config_variable(name, variable, f"{variable}.{target_key(spec)}") for variable in DRAFT_VARIABLES]


def _served_name_overlay(spec: Spec) -> Manifest:
    name = spec.target.served_name
    return {"metadata": {"annotations": {SERVED_NAME_ANNOTATION: name}}} if name else {}


def _leader_overlay(spec: Spec) -> Manifest:
    """Makes the pod the leader of a group. See `worker_groups.py` for its gate and its workers."""
    if spec.target.nodes == 1:
        return {}
    return {
        "metadata": {"labels": {ROLE_LABEL: LEADER}, "annotations": {NODES_ANNOTATION: str(spec.target.nodes)}},
        "spec": {"schedulingGates": [{"name": PLACEMENT_GATE}]},
    }


def _gpus_per_pod(spec: Spec) -> int:
    return spec.target.ranks_per_pod if spec.device == "cuda" else 0

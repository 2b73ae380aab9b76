"""Builds the engines' pod template. No I/O.

A change to what a layout returns for an existing spec restarts every engine when the operator is upgraded. So a change
becomes a new layout, which a Deployment takes when its pods must roll anyway.
"""

from collections.abc import Iterable

from specfleet_api.policy import K_LIMIT, POLICY_ENV
from specfleet_api.resource import GPU, GROUP, HUB_TOKEN_KEY, LEADER, ROLE_LABEL, Draft, Spec, seconds
from specfleet_api.settings import (
    API_KEY_ENV,
    CONTROL_PORT,
    CONTROL_TOKEN_ENV,
    GRPC_PORT,
    HTTP_PORT,
    LOG_REQUESTS_ENV,
    TRACES_ENV,
    Device,
    EngineSettings,
)
from specfleet_operator.kube.names import (
    CACHE_VOLUME,
    ENGINE,
    NODES_ANNOTATION,
    PLACEMENT_GATE,
    POLICY_KEY,
    SCRATCH_VOLUME,
    SHM_VOLUME,
    TOKEN_KEY,
    child_names,
    labels,
)
from specfleet_operator.observe.snapshot import Manifest, digest
from specfleet_operator.policy.draft_swap import target_key
from specfleet_operator.policy.state import Swap
from specfleet_operator.render.merge import merge, users_overlay

SETTINGS_ANNOTATION = f"{GROUP}/settings"
LISTEN = ("--host=0.0.0.0", f"--port={HTTP_PORT}", f"--grpc-port={GRPC_PORT}")
_LAYOUT_ANNOTATION = f"{GROUP}/layout"
_UNROUTE_S = 3
"""A Service goes on sending requests to a stopping pod until every node has heard of the stop."""
_USER_ID = 65532
_HOME = "/scratch"
_CACHE = "/cache"
_DRAFT_VARIABLES = ("SPECFLEET_DRAFT_FLAG", "SPECFLEET_DRAFT_REVISION_FLAG", "SPECFLEET_DRAFT_QUANTIZATION_FLAG")


def pod_settings(spec: Spec, layout: int = 1) -> str:
    """A digest of the parts of a spec whose change replaces the pods."""
    settings = [_args(spec, layout), _resources(spec), spec.image, spec.hub_token_secret, _grace_s(spec)]
    # Only when set, so that a spec from before these fields keeps its digest.
    names = {"api_key_secret", "model_cache", "pod_template", "tracing"}
    later = spec.model_dump(mode="json", include=names, exclude_none=True)
    later = {field: value for field, value in later.items() if value}
    return digest([*settings, later] if later else settings)


def applied_settings(spec: Spec, live: Manifest | None) -> str:
    """The digest in the layout that this Deployment is due."""
    return pod_settings(spec, _layout(spec, live))


def draft_flags(spec: Spec, swap: Swap) -> dict[str, str]:
    """For the ConfigMap. Each is a whole flag, which an engine of any version takes. None can be left empty."""
    data: dict[str, str] = {}
    for target, draft in (({target_key(spec): spec.swappable} if spec.swappable else {}) | dict(swap.starts)).items():
        model, quantization = f"--draft={draft.model}", f"--draft-quantization={draft.quantization}"
        flags = model, f"--draft-revision={draft.revision}" if draft.revision else model, quantization
        data |= {f"{name}.{target}": flag for name, flag in zip(_DRAFT_VARIABLES, flags, strict=True)}
    return data


def pod_template(name: str, spec: Spec, image: str, token: str, live: Manifest | None) -> Manifest:
    """`live` is the Deployment as it stands. `spec` must have passed `check_spec`."""
    template = _first_layout(name, spec, image, token, layout := _layout(spec, live))
    if layout == 1:
        return template
    own = _second_layout(), _variables(name, spec), _model_cache(spec), _api_key(spec), _leader(spec)
    for overlay in (*own, users_overlay(spec)):
        template = merge(template, overlay)
    return template


def _layout(spec: Spec, live: Manifest | None) -> int:
    return 1 if live and _keeps_first_layout(live, spec) else 2


def _keeps_first_layout(live: Manifest, spec: Spec) -> bool:
    annotations = live["spec"]["template"]["metadata"].get("annotations", {})
    unchanged = _LAYOUT_ANNOTATION not in annotations and annotations.get(SETTINGS_ANNOTATION) == pod_settings(spec)
    # With no pods, as where admission refuses them, there is nothing to restart.
    # A gateway needs a newer image than any that has this layout.
    return unchanged and bool(live.get("status", {}).get("replicas")) and not spec.gateway


def _first_layout(name: str, spec: Spec, image: str, token: str, layout: int) -> Manifest:
    children = child_names(name)
    env = [
        {"name": POLICY_ENV, "valueFrom": {"configMapKeyRef": {"name": children["ConfigMap"], "key": POLICY_KEY}}},
        {"name": CONTROL_TOKEN_ENV, "valueFrom": {"secretKeyRef": {"name": children["Secret"], "key": TOKEN_KEY}}},
    ]
    if spec.hub_token_secret:
        source = {"name": spec.hub_token_secret, "key": HUB_TOKEN_KEY}
        env.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": source}})
    listen = [*LISTEN, f"--control-port={CONTROL_PORT}"]
    references = _draft_references(spec, layout)
    ports = {"http": HTTP_PORT, "grpc": GRPC_PORT, "control": CONTROL_PORT}
    container = {
        "name": ENGINE,
        "image": image,
        "command": ["specfleet", "serve"],
        "args": [*listen, f"--alias={name}", *references, *escaped(_args(spec, layout)[len(references) :])],
        "env": env,
        "ports": [{"name": port_name, "containerPort": port} for port_name, port in ports.items()],
        "resources": _resources(spec),
        # /livez answers while the models load, so no probe limits how long that takes.
        "startupProbe": _probe("/livez", period_s=2, failures=300),
        "livenessProbe": _probe("/livez", period_s=10, failures=6),
        "readinessProbe": _probe("/health", period_s=2, failures=3),
        "lifecycle": {"preStop": {"sleep": {"seconds": _UNROUTE_S}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return {
        "metadata": {
            "labels": labels(name),
            # A pod reads its token once, so a new token needs new pods.
            "annotations": {SETTINGS_ANNOTATION: pod_settings(spec, layout), f"{GROUP}/token-digest": digest(token)},
        },
        "spec": {
            "containers": [container],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": _grace_s(spec),
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            "tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}] if _on_gpu(spec) else [],
        },
    }


def _second_layout() -> Manifest:
    """The restricted Pod Security profile, and the folders that a user other than root needs."""
    # torch asks for the user's name, which an image's /etc/passwd may lack.
    env = {"HOME": _HOME, "TMPDIR": _HOME, "USER": "specfleet"}
    container = {
        "name": ENGINE,
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "volumeMounts": [{"name": SCRATCH_VOLUME, "mountPath": _HOME}, {"name": SHM_VOLUME, "mountPath": "/dev/shm"}],
    }
    identity = dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _USER_ID)
    return {
        "metadata": {"annotations": {_LAYOUT_ANNOTATION: "2"}},
        "spec": {
            "containers": [container],
            "securityContext": {"runAsNonRoot": True, **identity, "fsGroupChangePolicy": "OnRootMismatch"},
            # A runtime's own /dev/shm has 64 MiB.
            "volumes": [
                {"name": SCRATCH_VOLUME, "emptyDir": {}},
                {"name": SHM_VOLUME, "emptyDir": {"medium": "Memory"}},
            ],
        },
    }


def _variables(name: str, spec: Spec) -> Manifest:
    env = [{"name": LOG_REQUESTS_ENV, "value": "true"}, *tracing_variables(spec)]
    for key in _DRAFT_VARIABLES if spec.swappable else ():
        source = {"name": child_names(name)["ConfigMap"], "key": f"{key}.{target_key(spec)}"}
        env.append({"name": key, "valueFrom": {"configMapKeyRef": source}})
    return {"spec": {"containers": [{"name": ENGINE, "env": env}]}}


def tracing_variables(spec: Spec) -> list[Manifest]:
    if not (tracing := spec.tracing):
        return []
    sampler = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": str(tracing.sample_ratio)}
    return [{"name": name, "value": value} for name, value in ({TRACES_ENV: tracing.endpoint} | sampler).items()]


def _model_cache(spec: Spec) -> Manifest:
    """The hub client locks each file that it downloads, so replicas that start together fetch it once."""
    if (cache := spec.model_cache) is None:
        return {}
    volume: Manifest = {"persistentVolumeClaim": {"claimName": cache.claim_name}}
    if cache.host_path:
        volume = {"hostPath": {"path": cache.host_path, "type": "DirectoryOrCreate"}}
    container = {
        "name": ENGINE,
        # Not HF_HOME, which would also share a saved token.
        "env": [{"name": "HF_HUB_CACHE", "value": f"{_CACHE}/hub"}],
        "volumeMounts": [{"name": CACHE_VOLUME, "mountPath": _CACHE}],
    }
    return {"spec": {"containers": [container], "volumes": [{"name": CACHE_VOLUME} | volume]}}


def _api_key(spec: Spec) -> Manifest:
    if spec.api_key_secret is None:
        return {}
    variable = {"name": API_KEY_ENV, "valueFrom": {"secretKeyRef": {"name": spec.api_key_secret, "key": API_KEY_ENV}}}
    # An image from before API keys would ignore the variable and serve everyone. It refuses the flag.
    container = {"name": ENGINE, "command": ["specfleet", "serve", "--require-api-key"], "env": [variable]}
    return {"spec": {"containers": [container]}}


def _leader(spec: Spec) -> Manifest:
    """groups.py opens the gate, and makes the workers from this template."""
    if spec.target.nodes == 1:
        return {}
    return {
        "metadata": {"labels": {ROLE_LABEL: LEADER}, "annotations": {NODES_ANNOTATION: str(spec.target.nodes)}},
        "spec": {"schedulingGates": [{"name": PLACEMENT_GATE}]},
    }


def escaped(args: Iterable[str]) -> list[str]:
    """Kubernetes would expand $(NAME), which could copy a token into a model's name, and reduces $$ to $."""
    return [arg.replace("$", "$$") for arg in args]


def _draft_references(spec: Spec, layout: int) -> list[str]:
    return [f"$({name})" for name in _DRAFT_VARIABLES] if layout > 1 and spec.swappable else []


def _args(spec: Spec, layout: int) -> list[str]:
    references = _draft_references(spec, layout)
    return [*references, *engine_settings(spec, None if references or spec.pool else spec.draft).to_args()]


def engine_settings(spec: Spec, draft: Draft | None) -> EngineSettings:
    offload, eviction = spec.kv_cache.host_offload, spec.kv_cache.eviction
    return EngineSettings(
        model=spec.target.model,
        revision=spec.target.revision,
        dtype=spec.target.dtype,
        quantization=spec.target.quantization,
        max_model_len=spec.target.max_model_len,
        draft=draft.model if draft else None,
        draft_revision=draft.revision if draft else None,
        draft_quantization=draft.quantization if draft else EngineSettings.draft_quantization,
        device=Device(spec.device),
        max_k=K_LIMIT,  # the operator holds K under maxK, so that changing maxK restarts nothing
        kv_size=spec.kv_cache.size,
        kv_dtype=spec.kv_cache.dtype,
        memory_fraction=spec.kv_cache.memory_fraction,
        max_sequences=spec.batching.max_sequences,
        max_tokens=spec.batching.max_tokens,
        full_precision_layers=",".join(map(str, spec.kv_cache.full_precision_layers or ())) or None,
        prefix_caching=spec.kv_cache.prefix_caching,
        host_offload=offload.size if offload else None,
        host_offload_dtype=offload.dtype if offload else EngineSettings.host_offload_dtype,
        eviction=eviction.policy if eviction else None,
        kv_budget=eviction.budget if eviction else None,
        kv_ratio=eviction.ratio if eviction else None,
        tensor_parallel=spec.target.tensor_parallel,
        nodes=spec.target.nodes,
    )


def _on_gpu(spec: Spec) -> bool:
    return spec.device == "cuda"


def _resources(spec: Spec) -> Manifest:
    resources = spec.resources.to_manifest() if spec.resources else {}
    if _on_gpu(spec):
        resources["limits"] = resources.get("limits", {}) | {GPU: spec.target.tensor_parallel // spec.target.nodes}
    return resources


def _grace_s(spec: Spec) -> int:
    return _UNROUTE_S + seconds(spec.rollout.drain_timeout)


def _probe(path: str, period_s: int, failures: int) -> Manifest:
    return {
        "httpGet": {"path": path, "port": HTTP_PORT},
        "periodSeconds": period_s,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }

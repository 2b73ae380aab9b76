"""Builds the gateway's and the draft pool's objects, by `child_key`. Their pods are engine pods, changed. No I/O."""

from specfleet_api.policy import POLICY_ENV
from specfleet_api.resource import Spec, SpeculativeDeployment, Target, seconds
from specfleet_api.settings import CONTROL_TOKEN_ENV
from specfleet_operator.kube.names import BUDGET, DRAFT, GATEWAY, labels
from specfleet_operator.observe.snapshot import Manifest, Observation
from specfleet_operator.policy.rollout import blocked
from specfleet_operator.render.merge import merge, users_overlay
from specfleet_operator.render.pod import LISTEN, SETTINGS_ANNOTATION, escaped, pod_template

_RBAC = "rbac.authorization.k8s.io"


def gateway_children(deployment: SpeculativeDeployment, image: str, seen: Observation) -> dict[str, Manifest]:
    if not (gateway := deployment.spec.gateway):
        return {}
    name, namespace = deployment.metadata.name, deployment.metadata.namespace
    account, own = f"{name}-{GATEWAY}", labels(name, GATEWAY)
    rules = [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {"apiGroups": ["apps"], "resources": ["replicasets"], "verbs": ["get"]},
        {"apiGroups": ["apps"], "resources": ["deployments"], "resourceNames": [name], "verbs": ["get"]},
    ]
    budget = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    children: dict[str, Manifest] = {
        "ServiceAccount": {},
        "Role": {"apiVersion": f"{_RBAC}/v1", "rules": rules},
        "RoleBinding": {
            "apiVersion": f"{_RBAC}/v1",
            "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": account},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace}],
        },
        BUDGET: {
            "apiVersion": "policy/v1",
            "spec": budget | ({} if seen.other_gateway_budget else {"selector": {"matchLabels": own}}),
        },
        "Deployment": _deployment(own, gateway.replicas, _gateway_pod(deployment, image)),
    }
    return {f"{GATEWAY}/{kind}": body for kind, body in children.items()}


def pool_children(deployment: SpeculativeDeployment, image: str, token: str, seen: Observation) -> dict[str, Manifest]:
    name, spec = deployment.metadata.name, deployment.spec
    if not (spec.draft and (pool := spec.pool)):
        return {}
    device = pool.device or spec.device
    alike = Spec(
        target=Target(model=spec.draft.model),
        device=device,
        resources=pool.resources,
        hub_token_secret=spec.hub_token_secret,
        model_cache=spec.model_cache,
        pod_template=spec.pod_template if pool.pod_template is None else pool.pod_template,
    )
    flags = {
        "revision": spec.draft.revision,
        "quantization": spec.draft.quantization,
        "target": spec.target.model,
        "target-revision": spec.target.revision,
        "dtype": spec.target.dtype,
        "max-model-len": spec.target.max_model_len,
        "device": device,
        "kv-size": pool.kv_size,
    }
    args = [*(f"--{flag}={value}" for flag, value in flags.items() if value), "--", spec.draft.model]
    template = _recast(pod_template(name, alike, image, token, None), name, DRAFT, args, POLICY_ENV)
    make_room = bool(blocked(seen.draft_workers))
    return {f"{DRAFT}/Deployment": _deployment(labels(name, DRAFT), pool.replicas, template, make_room)}


def kept(live: Manifest) -> Manifest:
    """A Deployment as it stands."""
    return {"apiVersion": "apps/v1", "spec": live["spec"]}


def _gateway_pod(deployment: SpeculativeDeployment, image: str) -> Manifest:
    """It holds a ServiceAccount's token, so of `podTemplate` it takes only what pulling the image needs."""
    name, spec, gateway = deployment.metadata.name, deployment.spec, deployment.spec.gateway
    assert gateway
    alike = Spec(
        target=Target(model=spec.target.model),
        device="cpu",
        resources=gateway.resources,
        rollout=spec.rollout,
        api_key_secret=spec.api_key_secret,
        tracing=spec.tracing,
    )
    args = [
        f"--deployment={deployment.metadata.namespace}/{name}",
        f"--model={spec.target.model}",
        f"--alias={name}",
        f"--routing={'prefix' if gateway.routing == 'Prefix' else 'round-robin'}",
        f"--max-streams={gateway.max_streams}",
        f"--max-held={gateway.max_held}",
        f"--hold-timeout={seconds(gateway.hold_timeout)}",
        *(["--require-api-key"] if spec.api_key_secret else []),
    ]
    template = _recast(pod_template(name, alike, image, "", None), name, GATEWAY, args, POLICY_ENV, CONTROL_TOKEN_ENV)
    template["spec"]["containers"][0]["name"] = GATEWAY
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    pod = {
        "serviceAccountName": f"{name}-{GATEWAY}",
        "automountServiceAccountToken": True,
        "topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": labels(name, GATEWAY)}}],
        "imagePullSecrets": users_overlay(spec).get("spec", {}).get("imagePullSecrets", []),
    }
    return merge(template, {"spec": pod})


def _recast(template: Manifest, name: str, component: str, args: list[str], *unwanted: str) -> Manifest:
    (container,) = template["spec"]["containers"]
    container |= {"command": ["specfleet", component], "args": escaped([*LISTEN, *args])}
    container["env"] = [variable for variable in container["env"] if variable["name"] not in unwanted]
    container["ports"] = [port for port in container["ports"] if port["name"] != "control"]
    del template["metadata"]["annotations"][SETTINGS_ANNOTATION]
    return merge(template, {"metadata": {"labels": labels(name, component)}})


def _deployment(own: dict[str, str], replicas: int, template: Manifest, make_room: bool = False) -> Manifest:
    """Given room, no pod stops before its successor is ready, so a draft that cannot load leaves the old at work."""
    strategy = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": int(make_room)}}
    spec = {"replicas": replicas, "selector": {"matchLabels": own}, "strategy": strategy, "revisionHistoryLimit": 2}
    return {"apiVersion": "apps/v1", "spec": spec | {"template": template}}

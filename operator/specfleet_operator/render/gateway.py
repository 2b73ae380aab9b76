"""Builds the gateway's workload, its PodDisruptionBudget, and the rights with which it finds the engines."""

import re

from specfleet_api.resource import Gateway, RuntimeName, Spec, SpeculativeDeployment
from specfleet_api.settings import GRPC_PORT, HTTP_PORT
from specfleet_api.util.duration import seconds
from specfleet_operator.kube.containers import container_ports
from specfleet_operator.kube.manifests import Manifest, annotation, digest, escape_variables
from specfleet_operator.kube.names import (
    CANARY,
    CANARY_DEPLOYMENT,
    GATEWAY,
    IMAGE_ANNOTATION,
    MODEL_KEY,
    MODEL_VARIABLE,
    PLAIN,
    PLAIN_DEPLOYMENT,
    TRIAL,
    labels,
    runtime_labels,
)
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.revision_state import CanaryPlan
from specfleet_operator.render.layout import image_of, keep_running_template, runtime_of
from specfleet_operator.render.merge import merge, pod_template_overlay
from specfleet_operator.render.parts import (
    GPU_TOLERATION,
    api_key_variables,
    base_template,
    config_variable,
    container_resources,
    deployment_body,
    env_overlay,
    grace_period_s,
    merge_all,
    pause_s,
    tracing_variables,
)
from specfleet_operator.render.requests import GATEWAY_REQUESTS, with_default_requests
from specfleet_operator.render.router import none_can_start, router_children, router_overlay
from specfleet_operator.runtimes.specfleet import LISTEN_ARGS

_DEPLOYMENT = f"{GATEWAY}/Deployment"
_MESH_KEY = re.compile(r"([^/]*\.)?(istio|linkerd)\.io/.*")
"""The labels and annotations that put a pod into a mesh. A gateway outside it could not reach engines inside."""


def fronted_runtime(spec: Spec, observed: Observation) -> RuntimeName:
    """The gateway's `--runtime`. With vLLM it fronts pods of both, so that lasts while any pod may be vLLM's."""
    keys = ("Deployment", PLAIN_DEPLOYMENT, CANARY_DEPLOYMENT)
    live = [observed.children[key] for key in keys if key in observed.children]
    present = {spec.runtime, *map(runtime_of, live), *(pod.runtime for pod in observed.pods)}
    return RuntimeName.VLLM if RuntimeName.VLLM in present else RuntimeName.SPECFLEET


def to_front(deployment: SpeculativeDeployment, canary: CanaryPlan) -> SpeculativeDeployment:
    """The resource as its gateway must see it: with the runtime of a new revision, unless that has failed."""
    if canary.spec is None or canary.failure:
        return deployment
    return deployment.model_copy(update={"spec": deployment.spec.model_copy(update={"runtime": canary.spec.runtime})})


def gateways_lag(spec: Spec, observed: Observation) -> bool:
    """Whether a gateway may still get or hold a request that no pod of the spec's runtime could answer for it."""
    live = observed.children.get(_DEPLOYMENT)
    if not (spec.gateway and live) or spec.runtime is RuntimeName.SPECFLEET:
        return False
    gateways = (*observed.gateways, *observed.stopping_gateways)
    return {runtime_of(live), *(pod.runtime for pod in gateways)} != {spec.runtime}


def gateway_children(deployment: SpeculativeDeployment, image: str, observed: Observation) -> dict[str, Manifest]:
    """The bodies of the gateway's objects, by `child_key`. Empty if the spec has no gateway."""
    gateway = deployment.spec.gateway
    if not gateway:
        return {}
    name = deployment.metadata.name
    namespace = deployment.metadata.namespace
    account = f"{name}-{GATEWAY}"
    pod_labels = labels(name, GATEWAY)
    runtime = fronted_runtime(deployment.spec, observed)
    deployments = [name, f"{name}-{CANARY}"]
    if runtime is RuntimeName.SPECFLEET:
        image = _image(image, observed)
    else:
        deployments += [f"{name}-{PLAIN}", f"{name}-{TRIAL}"]
    children = router_children(
        namespace,
        account,
        pod_labels=pod_labels,
        deployments=deployments,
        live_account=observed.children.get(f"{GATEWAY}/ServiceAccount", {}),
        pull_secrets=observed.platform.pull_secrets,
        other_pdb=observed.other_gateway_pdb,
    )
    children["Deployment"] = _deployment(deployment, gateway, image, observed)
    return {f"{GATEWAY}/{kind}": body for kind, body in children.items()}


def _image(engine_image: str, observed: Observation) -> str:
    """A gateway that serves moves to a new image only once an engine serves on it, so a bad spec leaves it alone.

    At zero replicas it moves at once, since it may be the gateway's request that must start that engine.
    """
    live = observed.children.get(_DEPLOYMENT)
    engines = observed.children.get("Deployment")
    if not (live and engines and observed.requested_replicas and any(pod.ready for pod in observed.gateways)):
        return engine_image
    proven = image_of(engines["spec"]["template"]) == engine_image and any(pod.current for pod in observed.ready)
    canary = observed.children.get(CANARY_DEPLOYMENT)
    if canary and image_of(canary["spec"]["template"]) == engine_image:
        proven = proven or any(pod.current and pod.ready for pod in observed.canary_pods)
    applied = annotation(live, IMAGE_ANNOTATION) or image_of(live["spec"]["template"])
    return engine_image if proven else applied


def _deployment(deployment: SpeculativeDeployment, gateway: Gateway, image: str, observed: Observation) -> Manifest:
    template = _gateway_template(deployment, gateway, image, fronted_runtime(deployment.spec, observed))
    body = deployment_body(labels(deployment.metadata.name, GATEWAY), template, replicas=gateway.replicas)
    # Only `gateway.podTemplate` is the spec's say in a gateway's placement.
    own_fields = ("affinity", "nodeSelector", "tolerations") if gateway.pod_template else ()
    body = keep_running_template(
        body,
        None if none_can_start(observed.gateways) else observed.children.get(_DEPLOYMENT),
        resources=container_resources(gateway.resources, gpus=0),
        pod_fields=("imagePullSecrets", "terminationGracePeriodSeconds", *own_fields),
    )
    return merge(body, {"metadata": {"annotations": {IMAGE_ANNOTATION: image}}})


def _gateway_template(
    deployment: SpeculativeDeployment, gateway: Gateway, image: str, runtime: RuntimeName
) -> Manifest:
    name = deployment.metadata.name
    spec = deployment.spec
    pod_labels = labels(name, GATEWAY)
    args = [
        f"--deployment={deployment.metadata.namespace}/{name}",
        f"--alias={name}",
        f"--routing={'prefix' if gateway.routing == 'Prefix' else 'round-robin'}",
        f"--max-streams={gateway.max_streams}",
        f"--max-held={gateway.max_held}",
        f"--hold-timeout={seconds(gateway.hold_timeout)}",
        *(["--require-api-key"] if spec.api_key_secret else []),
        *([] if runtime is RuntimeName.SPECFLEET else [f"--runtime={runtime.label}"]),
    ]
    container = {
        "name": GATEWAY,
        "image": image,
        "command": ["specfleet", "gateway"],
        "args": [*LISTEN_ARGS, f"--model=$({MODEL_VARIABLE})", *map(escape_variables, args)],
        "env": [config_variable(name, MODEL_VARIABLE, MODEL_KEY)],
        "ports": container_ports(http=HTTP_PORT, grpc=GRPC_PORT),
    }
    variables = [*tracing_variables(spec), *api_key_variables(spec)]
    resources = container_resources(gateway.resources, gpus=0)
    overlay = merge(_from_engines(spec), pod_template_overlay(gateway.pod_template))
    return merge_all(
        base_template(
            pod_labels | runtime_labels(runtime),
            container,
            resources=with_default_requests(resources, GATEWAY_REQUESTS),
            rollout=spec.rollout,
            token="",  # A gateway has no control token, so a new one does not restart it.
            settings=digest([args, variables, resources, pause_s(spec.rollout), grace_period_s(spec.rollout), overlay]),
        ),
        env_overlay(GATEWAY, variables),
        router_overlay(f"{name}-{GATEWAY}", pod_labels),
        overlay,
    )


def _from_engines(spec: Spec) -> Manifest:
    """What a gateway needs of the engines' template to be pulled, placed and meshed as they are.

    The pod holds a ServiceAccount's token, so it takes nothing else.
    """
    template = pod_template_overlay(spec.pod_template)
    metadata = {
        field: {key: value for key, value in entries.items() if _MESH_KEY.fullmatch(key)}
        for field, entries in template.get("metadata", {}).items()
    }
    pod = {field: template.get("spec", {}).get(field, []) for field in ("imagePullSecrets", "tolerations")}
    on_gpu_nodes = {"tolerations": [GPU_TOLERATION] if spec.device == "cuda" else []}
    return {
        "metadata": {field: entries for field, entries in metadata.items() if entries},
        "spec": merge(on_gpu_nodes, pod),
    }

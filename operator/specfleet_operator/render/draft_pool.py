"""Builds the draft pool's workload: the pods that run the draft model for all of a resource's engines."""

from collections.abc import Sequence

from specfleet_api.resource import DraftPool, Rollout, Spec, SpeculativeDeployment
from specfleet_api.settings import GRPC_PORT, HTTP_PORT
from specfleet_operator.kube.containers import container_ports, literal_variables
from specfleet_operator.kube.manifests import Manifest, digest, escape_variables
from specfleet_operator.kube.names import DRAFT, ENGINE, labels
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.rollout import has_waited, waiting_for_room
from specfleet_operator.render.layout import keep_running_template
from specfleet_operator.render.merge import pod_template_overlay
from specfleet_operator.render.parts import (
    base_template,
    container_resources,
    deployment_body,
    env_overlay,
    merge_all,
    model_cache_overlay,
    token_variables,
    with_groups,
)
from specfleet_operator.render.requests import draft_worker_requests, with_default_requests
from specfleet_operator.render.store import storage_secret_overlay
from specfleet_operator.runtimes.specfleet import LISTEN_ARGS, thread_variables

_STOPPING = Rollout(drain_timeout="30s")
"""A draft worker has nothing to drain: an engine that loses it only decodes more slowly."""
_POD_FIELDS = (
    *("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints", "hostAliases", "dnsConfig"),
    *("runtimeClassName", "priorityClassName", "imagePullSecrets", "serviceAccountName"),
)


def draft_pool_children(
    deployment: SpeculativeDeployment, image: str, token: str, observed: Observation, *, now: float
) -> dict[str, Manifest]:
    """The bodies of the pool's objects, by `child_key`. Empty if the spec has no pool."""
    spec = deployment.spec
    pool = spec.pool
    if not pool:
        return {}
    key = f"{DRAFT}/Deployment"
    live = observed.children.get(key)
    body = deployment_body(
        labels(deployment.metadata.name, DRAFT),
        with_groups(_worker_template(deployment, pool, image, token), observed.platform),
        replicas=pool.replicas,
        max_unavailable=int(_makes_room(spec, observed.draft_workers, live, now)),
    )
    return {key: keep_running_template(body, live, resources=_resources(spec, pool), pod_fields=_POD_FIELDS)}


def _makes_room(spec: Spec, workers: Sequence[Pod], live: Manifest | None, now: float) -> bool:
    """Whether an old worker stops before its successor starts. Once so, it stays so until the rollout ends.

    It stops first only to free its resources, so a draft that cannot load leaves the old one at work.
    """
    if all(worker.current for worker in workers):
        return False
    if live and live["spec"]["strategy"].get("rollingUpdate", {}).get("maxUnavailable") == 1:
        return True
    waiting = waiting_for_room(workers)
    return waiting is not None and (spec.rollout.max_unavailable > 0 or has_waited(waiting, now))


def _resources(spec: Spec, pool: DraftPool) -> Manifest:
    """A worker's resources, as far as the spec sets them."""
    return container_resources(pool.resources, gpus=1 if (pool.device or spec.device) == "cuda" else 0)


def _worker_template(deployment: SpeculativeDeployment, pool: DraftPool, image: str, token: str) -> Manifest:
    name = deployment.metadata.name
    spec = deployment.spec
    assert spec.draft
    flags = {
        "revision": spec.draft.revision,
        "quantization": spec.draft.quantization,
        "target": spec.target.model,
        "target-revision": spec.target.revision,
        "dtype": spec.target.dtype,
        "max-model-len": spec.target.max_model_len,
        "device": pool.device or spec.device,
        "kv-size": pool.kv_size,
    }
    args = [*(f"--{flag}={value}" for flag, value in flags.items() if value), "--", spec.draft.model]
    container = {
        "name": ENGINE,  # so that one `podTemplate` fits both the engines and the pool
        "image": image,
        "command": ["specfleet", "draft"],
        "args": [*LISTEN_ARGS, *map(escape_variables, args)],
        "env": token_variables(name, spec),
        "ports": container_ports(http=HTTP_PORT, grpc=GRPC_PORT),
    }
    overlay = pod_template_overlay(spec.pod_template if pool.pod_template is None else pool.pod_template)
    cache = spec.model_cache.to_manifest() if spec.model_cache else None
    storage_secret = [spec.storage_secret] if spec.storage_secret else []  # stored digests have no entry for it
    settings = digest([args, _resources(spec, pool), spec.hub_token_secret, cache, overlay, *storage_secret])
    resources = with_default_requests(_resources(spec, pool), draft_worker_requests(spec, spec.draft, pool))
    return merge_all(
        base_template(
            labels(name, DRAFT), container, resources=resources, rollout=_STOPPING, token=token, settings=settings
        ),
        env_overlay(ENGINE, literal_variables(thread_variables(resources))),
        model_cache_overlay(spec.model_cache),
        storage_secret_overlay(spec),
        overlay,
    )

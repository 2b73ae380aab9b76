"""Builds the objects that a SpeculativeEndpoint owns."""

import base64

from specfleet_api.certificates import CERTIFICATE_KEY, PRIVATE_KEY_KEY
from specfleet_api.endpoint_config import ADMIN_PORT, EndpointConfig
from specfleet_api.endpoint_resource import ENDPOINT_KIND, EndpointSpec, SpeculativeEndpoint
from specfleet_api.kube.labels import ENDPOINT_COMPONENT
from specfleet_api.resource import Metadata
from specfleet_api.settings import HTTP_PORT
from specfleet_api.util.duration import seconds
from specfleet_operator.kube.containers import container_ports, probes
from specfleet_operator.kube.endpoint_names import CONFIG_KEY, child_name, key_of, labels
from specfleet_operator.kube.manifests import Manifest, annotation, digest, owned_by
from specfleet_operator.kube.names import CANARY, IMAGE_ANNOTATION, PLAIN, SETTINGS_ANNOTATION, TRIAL
from specfleet_operator.observe.endpoint_snapshot import EndpointObservation
from specfleet_operator.render.layout import keep_running_template
from specfleet_operator.render.merge import merge, pod_template_overlay
from specfleet_operator.render.parts import base_template, container_resources, deployment_body, merge_all
from specfleet_operator.render.requests import GATEWAY_REQUESTS, with_default_requests
from specfleet_operator.render.router import none_can_start, router_children, router_overlay

_CONFIG_FOLDER = "/etc/specfleet/config"
_TLS_FOLDER = "/etc/specfleet/tls"
_ENGINE_SUFFIXES = ("", f"-{PLAIN}", f"-{TRIAL}", f"-{CANARY}")
"""These end the names of a member's Deployments of engines."""


def endpoint_settings(spec: EndpointSpec) -> str:
    """A digest of the parts of a spec whose change replaces the pods. That of an existing spec must never change."""
    resources = container_resources(spec.resources, gpus=0)
    stop = [seconds(spec.unroute_delay), seconds(spec.drain_timeout)]
    return digest([_flags(spec), spec.tls_secret, resources, stop, spec.pod_template or {}])


def config_secret(metadata: Metadata, config: EndpointConfig) -> Manifest:
    return _child(metadata, "Secret", {"data": {CONFIG_KEY: base64.b64encode(config.to_text().encode()).decode()}})


def endpoint_rights(
    endpoint: SpeculativeEndpoint, config: EndpointConfig, observed: EndpointObservation
) -> list[Manifest]:
    """The children that follow from the members, and so are applied even while the pods' template is refused."""
    metadata = endpoint.metadata
    name = child_name(metadata.name)
    engines = [member.name + suffix for member in config.deployments for suffix in _ENGINE_SUFFIXES]
    bodies = router_children(
        metadata.namespace,
        name,
        pod_labels=labels(metadata.name),
        deployments=[name, *engines],
        live_account=observed.workload.children.get(key_of("ServiceAccount"), {}),
        pull_secrets=observed.pull_secrets,
        other_pdb=observed.other_pdb,
    )
    return [_child(metadata, kind, body) for kind, body in bodies.items()]


def endpoint_workload(
    endpoint: SpeculativeEndpoint, default_image: str, observed: EndpointObservation
) -> list[Manifest]:
    """The Service and the Deployment. `podTemplate` must have passed `check_endpoint_template`."""
    metadata = endpoint.metadata
    spec = endpoint.spec
    # Ingress controllers and meshes read from `appProtocol` how to speak to the pods.
    port = {"name": "http", "port": HTTP_PORT, "targetPort": HTTP_PORT, "appProtocol": url_scheme(spec)}
    service = {"spec": {"selector": labels(metadata.name), "ports": [port]}}

    newest = [pod for pod in observed.pods if pod.current]
    # The image may be why no pod starts, as when it is of a release without endpoints.
    nothing_to_keep = none_can_start(newest) or (newest and all(pod.failure for pod in newest))
    live = None if nothing_to_keep else observed.workload.children.get(key_of("Deployment"))
    # A new default image waits until the pods must roll anyway, so that upgrading the operator restarts nothing.
    same_settings = live and annotation(live["spec"]["template"], SETTINGS_ANNOTATION) == endpoint_settings(spec)
    image = (annotation(live, IMAGE_ANNOTATION) if live and same_settings else "") or default_image
    body = deployment_body(labels(metadata.name), _template(endpoint, image), replicas=spec.replicas)
    body = merge(keep_running_template(body, live), {"metadata": {"annotations": {IMAGE_ANNOTATION: image}}})
    return [_child(metadata, "Service", service), _child(metadata, "Deployment", body)]


def url_scheme(spec: EndpointSpec) -> str:
    return "https" if spec.tls_secret else "http"


def _flags(spec: EndpointSpec) -> list[str]:
    return [
        f"--max-streams={spec.max_streams}",
        f"--max-held={spec.max_held}",
        f"--hold-timeout={seconds(spec.hold_timeout)}",
    ]


def _template(endpoint: SpeculativeEndpoint, image: str) -> Manifest:
    metadata = endpoint.metadata
    spec = endpoint.spec
    name = child_name(metadata.name)
    args = [
        "--host=0.0.0.0",
        f"--port={HTTP_PORT}",
        f"--admin-port={ADMIN_PORT}",
        f"--resource={metadata.namespace}/{metadata.name}",
        f"--config={_CONFIG_FOLDER}/{CONFIG_KEY}",
        *_flags(spec),
    ]
    tls: Manifest = {}
    if spec.tls_secret:
        args += [f"--tls-cert={_TLS_FOLDER}/{CERTIFICATE_KEY}", f"--tls-key={_TLS_FOLDER}/{PRIVATE_KEY_KEY}"]
        tls = _secret_overlay("tls", spec.tls_secret, _TLS_FOLDER, [CERTIFICATE_KEY, PRIVATE_KEY_KEY])
    container = {
        "name": ENDPOINT_COMPONENT,
        "image": image,
        "command": ["specfleet", "endpoint"],
        "args": args,
        "ports": container_ports(http=HTTP_PORT, admin=ADMIN_PORT),
        **probes(ADMIN_PORT),
    }
    return merge_all(
        base_template(
            labels(metadata.name),
            container,
            resources=with_default_requests(container_resources(spec.resources, gpus=0), GATEWAY_REQUESTS),
            rollout=spec.rollout,
            token="",
            settings=endpoint_settings(spec),
        ),
        router_overlay(name, labels(metadata.name)),
        _secret_overlay("config", name, _CONFIG_FOLDER, [CONFIG_KEY]),
        tls,
        pod_template_overlay(spec.pod_template),
    )


def _secret_overlay(volume: str, secret: str, folder: str, keys: list[str]) -> Manifest:
    """Mounts only these keys, so that `tlsSecret` cannot draw on a Secret made for something else."""
    source = {"secretName": secret, "items": [{"key": key, "path": key} for key in keys]}
    mount = {"name": volume, "mountPath": folder, "readOnly": True}
    container = {"name": ENDPOINT_COMPONENT, "volumeMounts": [mount]}
    return {"spec": {"containers": [container], "volumes": [{"name": volume, "secret": source}]}}


def _child(metadata: Metadata, kind: str, body: Manifest) -> Manifest:
    own = {"name": child_name(metadata.name), "labels": labels(metadata.name)} | owned_by(ENDPOINT_KIND, metadata)
    return merge({"apiVersion": "v1", "kind": kind, "metadata": own}, body)

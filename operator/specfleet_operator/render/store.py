"""Gives pods their way to a learning store, and to models in buckets and registries."""

from dataclasses import dataclass

from specfleet_api.certificates import AUTHORITY_KEY
from specfleet_api.resource import Learning, Spec
from specfleet_api.util.duration import seconds
from specfleet_api.util.quantity import parse_bytes
from specfleet_operator.kube.containers import literal_variables
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.kube.names import ENGINE, LEARNED_FLAG, STORE_VOLUME
from specfleet_operator.policy.draft_swap import target_key
from specfleet_operator.render.parts import env_overlay, secret_variable
from specfleet_store.weights.variables import CA_ENV, PLAIN_HTTP_ENV, REGISTRY_AUTH_ENV, UNSIGNED_ENV

_MOUNT = "/store"
_AWS_KEYS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
)
_SECRET_KEYS = {
    **{name: name for name in (*_AWS_KEYS, UNSIGNED_ENV, REGISTRY_AUTH_ENV, PLAIN_HTTP_ENV)},
    CA_ENV: AUTHORITY_KEY,
}
"""The key of `storageSecret` for each variable. So only the Secret says where its credentials may go.

A pull Secret's .dockerconfigjson is left out, since an author may use only those on the allow-list.
"""


def store_root(namespace: str, name: str, settings: Learning) -> str:
    """The resource's own part of the store, as its pods see it."""
    url = settings.store.url
    return f"{url.rstrip('/')}/{namespace}/{name}" if url else _MOUNT


def target_folder(namespace: str, name: str, spec: Spec) -> str:
    """Where the samples and the drafts of the spec's target lie."""
    assert spec.learning
    return f"{store_root(namespace, name, spec.learning)}/{target_key(spec)}"


@dataclass(frozen=True)
class EngineStore:
    """What an engine takes from the store."""

    folder: str
    learned: str = ""
    """The version to start with, on a runtime that cannot swap drafts."""
    reloads: int = 0
    """A change replaces the pods, which then try again to read that version."""

    def args(self, settings: Learning) -> list[str]:
        return [
            f"--capture={self.folder}",
            f"--capture-ratio={settings.sample_ratio}",
            f"--capture-retention={seconds(settings.retention)}s",
            f"--capture-max-size={parse_bytes(settings.max_size)}",
            *([f"{LEARNED_FLAG}={self.learned}"] if self.learned else []),
        ]


def store_overlay(name: str, spec: Spec) -> Manifest:
    """Mounts the resource's folder of the claim. A bucket needs `storage_secret_overlay` as well."""
    assert spec.learning
    claim = spec.learning.store.claim_name
    if claim:
        mount = {"name": STORE_VOLUME, "mountPath": _MOUNT, "subPath": name}
        volume = {"name": STORE_VOLUME, "persistentVolumeClaim": {"claimName": claim}}
        return {"spec": {"containers": [{"name": ENGINE, "volumeMounts": [mount]}], "volumes": [volume]}}
    return without_node_identity()


def without_node_identity() -> Manifest:
    """Without this, the store's client would take the node's own identity from the metadata service."""
    return env_overlay(ENGINE, literal_variables({"AWS_EC2_METADATA_DISABLED": "true"}))


def storage_secret_overlay(spec: Spec) -> Manifest:
    """Passes `storageSecret` whatever the models are, since a draft or an adapter can change while a pod runs.

    Every key is optional. An engine that needs the Secret only for samples then starts without it.
    """
    secret = spec.storage_secret
    if not secret:
        return {}
    variables = [secret_variable(name, secret, key, optional=True) for name, key in _SECRET_KEYS.items()]
    return env_overlay(ENGINE, variables)

"""Tells from a request's key whose it is."""

import hmac
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from specfleet_api.endpoint_config import EndpointConfig, key_digest
from specfleet_gateway.openai.errors import Unauthorized
from specfleet_gateway.util.auth import HOW_TO_AUTHORIZE
from specfleet_store.tenants import NO_TENANT, Tenant, names_tenant


@dataclass(frozen=True)
class Client:
    """A tenant, as the endpoint knows it."""

    name: str
    """As in the config, the metrics and the log. It is empty on an endpoint without keys."""
    tenant: Tenant
    """As the engines are told."""
    alone: bool
    """Whether the endpoint has no other tenant."""
    secret: bytes = field(default=b"", repr=False)
    """The endpoint's, which no client has."""

    def scoped(self, cache_key: str) -> str:
        """Returns what stands for a key that this tenant has chosen, in a cache that others use too."""
        return hmac.new(self.secret, json.dumps([self.tenant.name, cache_key]).encode(), "sha256").hexdigest()


class Keys:
    """The tenants of one config, by the digests of their keys."""

    def __init__(self, config: EndpointConfig, endpoint_name: str, secret: str) -> None:
        """Engines get `endpoint_name` before each tenant's, since two endpoints may front one deployment."""
        prefix = f"{endpoint_name}/" if endpoint_name else ""
        self._anonymous = Client("", NO_TENANT, alone=True) if config.allow_anonymous else None
        alone = len(config.tenants) == 1
        self._clients = {
            digest: Client(each.name, Tenant(prefix + each.name, each.priority), alone, secret.encode())
            for each in config.tenants
            for digest in each.key_digests
        }

    def identify(self, headers: Mapping[str, str]) -> Client:
        """Raises `Unauthorized`. The time of a look-up by digest says nothing of a key."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        client = self._anonymous or (self._clients.get(key_digest(bearer)) if scheme.lower() == "bearer" else None)
        client = client or self._clients.get(key_digest(headers.get("x-api-key", "")))
        if client is None:
            raise Unauthorized(HOW_TO_AUTHORIZE)
        if names_tenant(headers):
            raise Unauthorized("a request's tenant and priority come from its key, and no header may name them")
        return client

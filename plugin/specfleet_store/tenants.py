"""Tenants, as an endpoint names them to an engine, and the token without which the engine believes none of it."""

import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass

TENANT_HEADER = "x-specfleet-tenant"
TENANT_PRIORITY_HEADER = "x-specfleet-tenant-priority"
KNOWS_TENANTS_HEADER = "x-specfleet-knows-tenants"
"""On the reply to a `/health` request that has the gateway token: the engine keeps tenants apart."""
USAGE_HEADER = "x-specfleet-usage-id"
USAGE_PATH = "/specfleet/usage"
"""On vLLM, USAGE_PATH/ID has the tokens of the request that had this header, though its client may have left."""

_NAME = re.compile(r"[A-Za-z0-9._/-]{1,512}")
_PRIORITY_MESSAGE = "a tenant's priority must be a signed 32-bit integer"


@dataclass(frozen=True)
class Tenant:
    """Whose a request is. Tenants share no cache, and the scheduler is fair between those of one priority."""

    name: str = ""
    """Empty for the one nameless tenant, which has all requests that no endpoint has sent."""
    priority: int = 0
    """Lower goes first."""

    def __post_init__(self) -> None:
        if (self.name or self.priority) and not _NAME.fullmatch(self.name):
            raise ValueError("a tenant's name must be 1 to 512 letters, digits and characters of '._/-'")
        if not -(2**31) <= self.priority < 2**31:
            raise ValueError(_PRIORITY_MESSAGE)

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> "Tenant":
        """Raises `ValueError`."""
        priority = headers.get(TENANT_PRIORITY_HEADER, "0")
        if not re.fullmatch(r"-?[0-9]{1,10}", priority):
            raise ValueError(_PRIORITY_MESSAGE)
        return cls(headers.get(TENANT_HEADER, ""), int(priority))

    def headers(self) -> dict[str, str]:
        """The HTTP headers that name it."""
        return {TENANT_HEADER: self.name, TENANT_PRIORITY_HEADER: str(self.priority)} if self.name else {}


NO_TENANT = Tenant()


def names_tenant(headers: Mapping[str, str]) -> bool:
    return TENANT_HEADER in headers or TENANT_PRIORITY_HEADER in headers


def gateway_token(control_token: str) -> str:
    """Derives the token that opens an engine's inference routes and may name a tenant. It opens no other route."""
    key = control_token.removeprefix("\ufeff").strip().encode(errors="surrogateescape")
    return hmac.new(key, b"specfleet gateway token", "sha256").hexdigest()

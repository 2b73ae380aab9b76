"""Tenants, as an endpoint names them. The headers and the token are those of `specfleet_api.tenants`."""

import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass

TENANT_HEADER = "x-specfleet-tenant"
TENANT_PRIORITY_HEADER = "x-specfleet-tenant-priority"
KNOWS_TENANTS_HEADER = "x-specfleet-knows-tenants"

_NAME = re.compile(r"[A-Za-z0-9._/-]{1,512}")


@dataclass(frozen=True)
class Tenant:
    """Whose a request is. Those that no endpoint has sent belong to the one that has no name."""

    name: str = ""
    priority: int = 0
    """Lower goes first."""

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> "Tenant":
        """Raises `ValueError`."""
        name = headers.get(TENANT_HEADER, "")
        priority = headers.get(TENANT_PRIORITY_HEADER, "0")
        if not re.fullmatch(r"-?[0-9]{1,10}", priority) or not -(2**31) <= int(priority) < 2**31:
            raise ValueError("a tenant's priority must be a signed 32-bit integer")
        if (name or int(priority)) and not _NAME.fullmatch(name):
            raise ValueError("a tenant's name must be 1 to 512 letters, digits and characters of '._/-'")
        return cls(name, int(priority))

    def headers(self) -> dict[str, str]:
        return {TENANT_HEADER: self.name, TENANT_PRIORITY_HEADER: str(self.priority)} if self.name else {}


NO_TENANT = Tenant()


def names_tenant(headers: Mapping[str, str]) -> bool:
    return TENANT_HEADER in headers or TENANT_PRIORITY_HEADER in headers


def gateway_token(control_token: str) -> str:
    """Derives the token that opens the inference routes and may name a tenant. It opens no other route."""
    return hmac.new(control_token.encode(), b"specfleet gateway token", "sha256").hexdigest()

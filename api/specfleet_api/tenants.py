"""Tenants and the gateway token. They are defined in `specfleet_store`, since vLLM's image lacks this package."""

from specfleet_store.tenants import (
    KNOWS_TENANTS_HEADER,
    NO_TENANT,
    TENANT_HEADER,
    TENANT_PRIORITY_HEADER,
    USAGE_HEADER,
    USAGE_PATH,
    Tenant,
    gateway_token,
    names_tenant,
)

__all__ = [
    "KNOWS_TENANTS_HEADER",
    "NO_TENANT",
    "TENANT_HEADER",
    "TENANT_PRIORITY_HEADER",
    "USAGE_HEADER",
    "USAGE_PATH",
    "Tenant",
    "gateway_token",
    "names_tenant",
]

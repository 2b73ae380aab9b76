"""How a request's tenant travels through an HTTP front end: in its ASGI scope, where no client can write."""

from starlette.types import Scope

from specfleet_store.tenants import NO_TENANT, Tenant

NEEDS_GATEWAY_TOKEN = "only an endpoint, which has the engine's gateway token, may name a tenant or its priority"
_KEY = "specfleet.tenant"


def set_tenant(scope: Scope, tenant: Tenant) -> None:
    """Called by whatever has authenticated the request, before its route runs."""
    scope[_KEY] = tenant


def tenant_of(scope: Scope) -> Tenant:
    tenant: Tenant = scope.get(_KEY, NO_TENANT)
    return tenant

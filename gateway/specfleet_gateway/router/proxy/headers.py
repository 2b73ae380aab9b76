"""Which headers cross the proxy."""

from collections.abc import Iterable

from specfleet_api.generation import Origin
from specfleet_gateway.telemetry.request_log import REQUEST_ID, TRACEPARENT
from specfleet_store.tenants import NO_TENANT, TENANT_HEADER, TENANT_PRIORITY_HEADER, USAGE_HEADER, Tenant

_HOP_BY_HOP = frozenset(
    (
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    )
)
_NOT_FOR_REPLICAS = _HOP_BY_HOP | {
    "host",
    "content-length",
    "expect",
    "accept-encoding",
    "authorization",
    "x-api-key",
    REQUEST_ID,
    TRACEPARENT,
    TENANT_HEADER,
    TENANT_PRIORITY_HEADER,
    USAGE_HEADER,
}
"""A replica gets the gateway's API key and no other credential, and must not compress what the gateway reads."""
_NOT_FOR_CLIENTS = _HOP_BY_HOP | {"date", "server"}


def for_replica(
    headers: Iterable[tuple[str, str]], origin: Origin, tenant: Tenant = NO_TENANT
) -> list[tuple[str, str]]:
    """`headers` are the client's, with names in lower case."""
    passed = [(name, value) for name, value in headers if name not in _NOT_FOR_REPLICAS and value.isprintable()]
    own = {REQUEST_ID: origin.request_id, TRACEPARENT: origin.traceparent, **tenant.headers()}
    return passed + [(name, value) for name, value in own.items() if value]


def for_client(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(name.lower(), value) for name, value in headers if name.lower().decode("latin-1") not in _NOT_FOR_CLIENTS]

"""Checks an endpoint's spillover targets against the operator's allow-list of hosts."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from ipaddress import IPv6Address
from urllib.parse import urlsplit

from specfleet_api.endpoint_resource import Spillover
from specfleet_operator.causes import Cause

_DEFAULT_PORTS = {"http": 80, "https": 443}
_ENTRY = re.compile(r"(?:(?P<name>[-.*a-z0-9]+)|\[(?P<address>[0-9a-f:.]+)\])(?::(?P<port>[1-9][0-9]{0,4}|\*))?")


def parse_entry(entry: str) -> tuple[str, str]:
    """Returns the patterns of the host and the port in HOST or HOST:PORT. Raises ValueError."""
    parts = _ENTRY.fullmatch(entry.lower())
    if not parts:
        raise ValueError(f"{entry!r} is not HOST or HOST:PORT, such as llm.eu.example.com")
    return parts["name"] or str(IPv6Address(parts["address"])), parts["port"] or str(_DEFAULT_PORTS["https"])


def is_allowed(url: str, entries: Sequence[str]) -> bool:
    """Whether an entry names the host and the port that a client would dial."""
    try:
        parts = urlsplit(url)
        host = parts.hostname or ""
        host = str(IPv6Address(host)) if "[" in parts.netloc else host
        port = str(parts.port or _DEFAULT_PORTS[parts.scheme])
    except (ValueError, KeyError):
        return False
    patterns = map(parse_entry, entries)
    return "@" not in parts.netloc and any(
        fnmatchcase(host, hosts) and ports in (port, "*") for hosts, ports in patterns
    )


def allowed_targets(targets: Sequence[Spillover], entries: Sequence[str]) -> tuple[list[Spillover], Cause | None]:
    """Returns the targets that are allowed, and what to say of the others."""
    allowed = [target for target in targets if is_allowed(target.url, entries)]
    refused = ", ".join(target.url for target in targets if target not in allowed)
    message = (
        f"nothing spills over to {refused}, since the operator's allow-list lacks the host and port;"
        " remove it, or have HOST (for port 443) or HOST:PORT added to the chart's endpoint.allowedSpilloverHosts"
    )
    return allowed, Cause("HostNotAllowed", message) if refused else None

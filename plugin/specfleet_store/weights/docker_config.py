"""Finds a registry's credentials in a Docker config.json."""

import base64
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from specfleet_store.weights.errors import FetchError
from specfleet_store.weights.url import OciUrl
from specfleet_store.weights.variables import REGISTRY_AUTH_ENV

DOCKER_HUB = "registry-1.docker.io"
_DOCKER_HUB_NAMES = ("docker.io", "index.docker.io")


class Login(NamedTuple):
    basic: str
    """USER:PASSWORD in Base64. It may be empty if there is a token."""
    identity_token: str


def registry_host(name: str) -> str:
    return DOCKER_HUB if name.lower() in _DOCKER_HUB_NAMES else name.lower()


def find_login(url: OciUrl) -> Login | None:
    """Returns the entry that names this very host and port, with the longest path that the repository lies under.

    A wildcard matches nothing, since whoever names a model could own one of its hosts. No credential helper is run.
    """
    origin, text = _read_config()
    wanted = f"{registry_host(url.registry)}/{url.repository}/"
    try:
        entries = {_scope(key): entry for key, entry in json.loads(text).get("auths", {}).items()}
        scope = max((scope for scope in entries if wanted.startswith(scope)), key=len, default=None)
        return _login(entries[scope]) if scope else None
    except json.JSONDecodeError as error:
        raise FetchError(f"{origin} is not a Docker config: its JSON is wrong at line {error.lineno}") from None
    except (ValueError, TypeError, AttributeError, RecursionError):  # Their messages may quote a password.
        raise FetchError(f'{origin} is not a Docker config, such as {{"auths": {{HOST: {{"auth": ...}}}}}}') from None


def _read_config() -> tuple[str, bytes]:
    """Returns where it is from, and bytes, in which `json` also reads a BOM and UTF-16."""
    text = os.environ.get(REGISTRY_AUTH_ENV, "").strip()
    if text:
        return REGISTRY_AUTH_ENV, os.fsencode(text)
    path = Path(os.environ.get("DOCKER_CONFIG") or "~/.docker", "config.json")
    try:
        return str(path), path.expanduser().read_bytes().strip() or b"{}"
    except (FileNotFoundError, RuntimeError):
        return "", b"{}"
    except OSError as error:
        raise FetchError(f"cannot read {path}: {error.strerror}") from None


def _scope(key: str) -> str:
    """Returns HOST/ or HOST/PATH/. A key may also be the URL of the registry's API."""
    host, _, path = key.strip().rpartition("://")[2].partition("/")
    parts = [part for part in path.split("/") if part]
    if parts[:1] in (["v1"], ["v2"]):
        del parts[0]
    return "/".join([registry_host(host), *parts, ""])


def _login(entry: dict[str, Any]) -> Login | None:
    pair = base64.b64decode(entry.get("auth") or "").strip()  # `echo USER:PASSWORD | base64` adds a line's end.
    if not pair and entry.get("username"):
        pair = f"{entry['username']}:{entry.get('password', '')}".strip().encode()
    login = Login(base64.b64encode(pair).decode(), (entry.get("identitytoken") or "").strip())
    return login if any(login) else None

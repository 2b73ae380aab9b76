"""The file that `specfleet endpoint` serves from. The operator writes it into a Secret, and so can a person."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import yaml
from pydantic import AfterValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from specfleet_api.fields import Model
from specfleet_api.resource import RuntimeName
from specfleet_api.settings import StartupError, checked_addresses

ADMIN_PORT = 9090
"""An endpoint's second port, which has /metrics and the pods' exchange of usage."""

_Name = Annotated[str, Field(pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=253)]
_Secret = Annotated[str, Field(pattern=r"^[ -~]*$", repr=False)]


class ConfigError(Exception):
    """The file cannot be used. The message names the field and never quotes a secret."""


def key_digest(key: str) -> str:
    """Returns the SHA-256 of an API key, without the BOM and the line end that a file may have added."""
    return hashlib.sha256(key.removeprefix("\ufeff").strip().encode(errors="backslashreplace")).hexdigest()


def config_digest(data: bytes) -> str:
    """Names a config file's content, so that the operator can tell which one a pod has."""
    return hashlib.sha256(data).hexdigest()[:16]


def _checked_digest(digest: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", digest):
        raise ValueError("must be a key's SHA-256, as `printf %s KEY | sha256sum` gives it")
    return digest.lower()


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, since PyYAML would drop the first value, which may be a list of tenants or a rate."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        names = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in names:
                raise ConfigError(f"{key.value:.40} is given twice, at line {key.start_mark.line + 1}")
            names.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Strict(Model):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


class DeploymentConfig(_Strict):
    """One fleet behind the endpoint."""

    name: _Name
    runtime: RuntimeName = RuntimeName.SPECFLEET
    """As the gateway's `--runtime`: vLLM can front pods of both runtimes, so it is set while any pod may be vLLM's."""
    gateway_token: _Secret = ""
    """The bearer token for its engines, with which they believe a request's tenant."""
    engines: tuple[str, ...] = ()
    """Fixed addresses: gRPC ones, or under vLLM, HTTP ones. Without any, the pods of the resource `name` serve."""
    model: str = ""
    """The model to hold requests for while no engine serves."""
    routing: Literal["Prefix", "RoundRobin"] = "Prefix"

    @field_validator("engines")
    @classmethod
    def _check_engines(cls, engines: tuple[str, ...]) -> tuple[str, ...]:
        return _addresses(engines)


class TenantConfig(_Strict):
    """One client of the endpoint."""

    name: _Name
    key_digests: tuple[Annotated[str, AfterValidator(_checked_digest)], ...] = ()
    """The `key_digest` of each of its keys. There are two during a rotation. With none, it cannot get in."""
    priority: int = Field(default=0, ge=-(2**31), lt=2**31)
    """Lower goes first."""
    tokens_per_minute: int | None = Field(default=None, ge=1)


class SpilloverConfig(_Strict):
    """Another endpoint, which takes requests while the local fleet is full or down."""

    url: str
    api_key: _Secret = ""
    ca_certificate: str = Field(default="", repr=False)
    """In PEM: the authorities to trust for this target, in place of the system's."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        rule = "must be an address with no user, query or /v1, such as https://llm.eu.example.com"
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            raise ValueError(rule) from None
        is_plain = url.isascii() and url.isprintable() and not set(url) & set("@?#\\ ")
        if not (is_valid and is_plain) or parts.path.rstrip("/").endswith("/v1"):
            raise ValueError(rule)
        return url.rstrip("/")


class EndpointConfig(_Strict):
    """All that can change while an endpoint runs."""

    deployments: tuple[DeploymentConfig, ...]
    tenants: tuple[TenantConfig, ...] = ()
    allow_anonymous: bool = False
    """Serves without keys. An endpoint that has merely lost its tenants stays closed."""
    spillover: tuple[SpilloverConfig, ...] = ()
    """In the order in which they are tried."""
    peer_token: _Secret = ""
    """The secret with which the endpoint's processes tell each other their tenants' usage."""
    peers: tuple[str, ...] = ()
    """Outside Kubernetes: the addresses of the other processes' second ports."""

    @field_validator("peers")
    @classmethod
    def _check_peers(cls, peers: tuple[str, ...]) -> tuple[str, ...]:
        return _addresses(peers)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for kind, items in (("deployments", self.deployments), ("tenants", self.tenants)):
            for name, count in Counter(item.name for item in items).items():
                if count > 1:
                    raise ValueError(f"two {kind} are named {name}")
        owners: dict[str, str] = {}
        for tenant in self.tenants:
            for digest in tenant.key_digests:
                if owners.setdefault(digest, tenant.name) != tenant.name:
                    raise ValueError(f"tenants {owners[digest]} and {tenant.name} have the same key")
        if key_digest("") in owners:
            raise ValueError(f"tenant {owners[key_digest('')]} has the digest of an empty key")
        if self.allow_anonymous and self.tenants:
            raise ValueError("allowAnonymous is for an endpoint without tenants")
        if self.peers and not self.peer_token:
            raise ValueError("peers need a peerToken")
        return self

    def to_text(self) -> str:
        """Returns the file's content. Defaults are left out, so that an older endpoint can read what it supports."""
        return self.model_dump_json(by_alias=True, exclude_defaults=True)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ConfigError(f"{name:.40} is given twice")
    return dict(pairs)


def _read_document(data: bytes) -> Any:
    """JSON comes first, since PyYAML refuses its tabs, and some characters that a model's name may have."""
    with suppress(ValueError, RecursionError):
        return json.loads(data, object_pairs_hook=_without_repeats)
    try:
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:  # Its own text would quote the line, which may hold a secret.
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"it is not valid YAML{line}") from None
    except (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError):  # The last two: a wrong tag.
        raise ConfigError("it is not YAML in UTF-8 or UTF-16") from None


def parse_config(data: bytes) -> EndpointConfig:
    """Reads YAML or JSON. Raises `ConfigError`."""
    document = _read_document(data)
    if not isinstance(document, dict):
        raise ConfigError("it must be a mapping with the key deployments")
    try:
        return EndpointConfig.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{path[1:]}: {message}" if path else message) from None


def _addresses(addresses: Iterable[str]) -> tuple[str, ...]:
    try:
        return checked_addresses(addresses, "it")
    except StartupError as error:
        raise ValueError(str(error)) from None

"""Builds the file that an endpoint's pods serve from. No I/O.

It never refuses: whatever is at fault is left out and named, so that no fault can keep a revoked key in the file.
"""

import base64
import secrets
import ssl
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from specfleet_api.certificates import AUTHORITY_KEY
from specfleet_api.endpoint_config import (
    ConfigError,
    DeploymentConfig,
    EndpointConfig,
    SpilloverConfig,
    TenantConfig,
    key_digest,
    parse_config,
)
from specfleet_api.endpoint_resource import PREVIOUS_API_KEY, EndpointSpec, Spillover, Tenant
from specfleet_api.resource import Spec
from specfleet_api.settings import API_KEY_ENV
from specfleet_operator.causes import Cause, Setback, Stall
from specfleet_operator.kube.endpoint_names import CONFIG_KEY, key_of
from specfleet_operator.observe.endpoint_snapshot import Children, EndpointObservation, Member, MemberFleet

_MAX_KEY_BYTES = 4096
_MAX_AUTHORITY_BYTES = 64 << 10
"""With this, eight targets leave room for the rest in a Secret's 1 MiB."""


@dataclass(frozen=True)
class BuiltConfig:
    config: EndpointConfig
    models: tuple[str, ...] = ()
    """The names that lead to a member."""
    problems: tuple[Cause, ...] = ()
    """Why parts of the spec are left out, or serve less than they should."""


class _Unusable(Stall):
    """A Secret cannot be used as it is."""


def build_config(spec: EndpointSpec, targets: Sequence[Spillover], observed: EndpointObservation) -> BuiltConfig:
    """`targets` are those of `spec.spillover` that the allow-list permits."""
    live = live_config(observed.config)
    problems: list[Cause] = []
    tenants = _tenants(spec.tenants or (), observed, live, problems)
    members = _members(spec, observed.members, live, problems)
    config = EndpointConfig(
        deployments=tuple(_deployment(*member) for member in members),
        tenants=tenants,
        allow_anonymous=spec.tenants is None,
        spillover=tuple(_spillover(targets, observed, problems)),
        peer_token=live.peer_token or secrets.token_urlsafe(32),
    )
    models = _models({name: member for name, member, _ in members}, problems)
    return BuiltConfig(config, models, tuple(problems))


def live_config(config: Children) -> EndpointConfig:
    """What the Secret holds now. It is empty if that is missing or damaged."""
    data = config.children.get(key_of("Secret"), {}).get("data", {})
    with suppress(ConfigError):
        return parse_config(base64.b64decode(data.get(CONFIG_KEY) or ""))
    return EndpointConfig(deployments=())


def _tenants(
    tenants: Sequence[Tenant], observed: EndpointObservation, live: EndpointConfig, problems: list[Cause]
) -> tuple[TenantConfig, ...]:
    claimants: dict[str, list[str]] = defaultdict(list)
    for tenant in tenants:
        try:
            digests = _key_digests(tenant.api_key_secret, observed)
        except _Unusable as error:
            problems.append(Setback(error.cause.reason, f"tenant {tenant.name} cannot get in: {error}"))
            continue
        for digest in digests:
            claimants[digest].append(tenant.name)

    # A key stays with the tenant that has it already, so that a copy in another's Secret cannot lock that one out.
    holders = {digest: tenant.name for tenant in live.tenants for digest in tenant.key_digests}
    owned = defaultdict(list)
    for digest, names in claimants.items():
        owner = names[0] if len(names) == 1 else holders.get(digest)
        owned[owner if owner in names else None].append(digest)
        if len(names) > 1:
            effect = f"it counts as {owner}'s" if owner in names else "it is refused"
            message = f"tenants {' and '.join(names)} have the same key, and {effect}; give each its own"
            problems.append(Cause("KeyShared", message))
    return tuple(
        TenantConfig(
            name=tenant.name,
            key_digests=tuple(owned[tenant.name]),
            priority=tenant.priority,
            tokens_per_minute=tenant.tokens_per_minute,
        )
        for tenant in tenants
    )


def _key_digests(secret: str, observed: EndpointObservation) -> list[str]:
    data = _data(secret, observed)
    keys = [_api_key(secret, data, API_KEY_ENV)]
    if _text(data.get(PREVIOUS_API_KEY, b"")):
        keys.append(_api_key(secret, data, PREVIOUS_API_KEY))
    return sorted(set(map(key_digest, keys)))


def _data(secret: str, observed: EndpointObservation) -> Mapping[str, bytes]:
    data = observed.secrets.get(secret)
    if data is None:
        raise _Unusable("SecretMissing", f"the Secret {secret} does not exist")
    return data


def _api_key(secret: str, data: Mapping[str, bytes], name: str) -> str:
    if name not in data:
        raise _Unusable("KeyMissing", f"the Secret {secret} lacks the key {name}")
    key = _text(data[name])
    if not (0 < len(key) <= _MAX_KEY_BYTES and key.isascii() and key.isprintable()):
        rule = f"one line of 1 to {_MAX_KEY_BYTES} printable ASCII characters"
        raise _Unusable("KeyInvalid", f"{name} in the Secret {secret} must be {rule}")
    return key


def _text(value: bytes) -> str:
    """Without the BOM and the line end that a Secret made from a file may have."""
    return value.decode("utf-8-sig", errors="replace").strip()


def _spillover(
    targets: Sequence[Spillover], observed: EndpointObservation, problems: list[Cause]
) -> Iterator[SpilloverConfig]:
    for target in targets:
        secret = target.api_key_secret
        try:
            data = _data(secret, observed) if secret else {}
            key = _api_key(secret, data, API_KEY_ENV) if secret else ""
            yield SpilloverConfig(url=target.url.lower(), api_key=key, ca_certificate=_authority(secret, data))
        except _Unusable as error:
            problems.append(Setback(error.cause.reason, f"nothing spills over to {target.url}: {error}"))


def _authority(secret: str | None, data: Mapping[str, bytes]) -> str:
    # A bundle's comments may be in any language, and OpenSSL takes only ASCII.
    pem = data.get(AUTHORITY_KEY, b"").decode("ascii", errors="ignore").strip()
    if not pem:
        return ""
    if len(pem) <= _MAX_AUTHORITY_BYTES:
        with suppress(ssl.SSLError, ValueError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
            return pem
    rule = f"certificates in PEM format, of at most {_MAX_AUTHORITY_BYTES >> 10} KiB"
    raise _Unusable("KeyInvalid", f"{AUTHORITY_KEY} in the Secret {secret} must be {rule}")


def _members(
    spec: EndpointSpec, selected: Sequence[Member], live: EndpointConfig, problems: list[Cause]
) -> list[tuple[str, Spec, MemberFleet]]:
    if not selected:
        problems.append(Setback("NothingSelected", "the selector matches no SpeculativeDeployment of this namespace"))
    # After the operator's start, these stand in until each member has had its first pass.
    before = {each.name: MemberFleet(each.runtime, each.gateway_token) for each in live.deployments}
    members = []
    for member in selected:
        fleet = member.fleet or before.get(member.name)
        in_force = fleet and fleet.spec
        has_key = any(each and each.api_key_secret for each in (member.spec, in_force))
        left_out = f"deployment {member.name} is left out"
        if member.spec is None:
            problems.append(Cause("MemberUnreadable", f"{left_out}, since this operator cannot read its spec"))
        elif has_key and spec.tenants is None:
            message = f"{left_out}, since it has an apiKeySecret and this endpoint takes requests without a key"
            problems.append(Cause("MemberNeedsKey", f"{message}; add tenants"))
        elif fleet is None:
            problems.append(Setback("MemberPending", f"{left_out} until its children are made; see its status"))
        else:
            members.append((member.name, in_force or member.spec, fleet))
            if fleet.old_pods and spec.tenants is not None:
                message = f"deployment {member.name} has pods that are too old to take tenants, and they get no request"
                remedy = "replace them with pods of this release's image"
                problems.append(Cause("MemberTooOld", f"{message}: {', '.join(fleet.old_pods[:3])}; {remedy}"))
    return members


def _deployment(name: str, spec: Spec, fleet: MemberFleet) -> DeploymentConfig:
    return DeploymentConfig(
        name=name,
        runtime=fleet.runtime,
        gateway_token=fleet.gateway_token,
        model=spec.target.name,
        routing=spec.gateway.routing if spec.gateway else "Prefix",
    )


def _models(members: Mapping[str, Spec], problems: list[Cause]) -> tuple[str, ...]:
    """A member's own name always leads to it. Any other name that two have leads to neither, but MEMBER:NAME does."""
    owners = defaultdict(list)
    adapters = {name: [adapter.name for adapter in spec.target.adapters or ()] for name, spec in members.items()}
    for name, spec in members.items():
        for model in {name, spec.target.name, *adapters[name]}:
            owners[model].append(name)
    models = set(members)
    for model, names in sorted(owners.items()):
        if len(names) == 1:
            models.add(model)
            continue
        instead = [f"{name}:{model}" if model in adapters[name] else name for name in names]
        models.update(instead)
        shared = f"deployments {' and '.join(names)} share the model name {model}"
        remedy = "set target.servedName, or rename the adapter"
        problems.append(Cause("ModelShared", f"{shared}, so clients must ask for {' or '.join(instead)}; {remedy}"))
    return tuple(sorted(models))

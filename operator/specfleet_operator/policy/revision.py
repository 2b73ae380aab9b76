"""Says which changes of a spec make a new revision of the target, and which spec is in force until it is promoted.

While a new revision is tried, and after it has failed, every other rule runs on the spec of the serving one. So its
pods go on restarting, scaling and learning as if the manifest had not changed.
"""

from dataclasses import dataclass
from typing import Any

from specfleet_api.resource import Gateway, Spec
from specfleet_operator.kube.manifests import digest
from specfleet_operator.policy.state import PolicyState

_LIVE_FIELDS = {"replicas", "autoscaling", "slo", "control", "gateway", "cost", "api_key_secret"}
_LIVE_SUBFIELDS = {
    "rollout": {"max_surge", "max_unavailable", "canary", "accept"},
    "speculation": {"mode", "k", "fallback_below", "unload_after"},
}
"""These fields act at once. All others, and so any new one, belong to a revision and wait with it."""


@dataclass(frozen=True)
class Specs:
    """The spec that the replicas follow, and that of a new revision which is not in force yet."""

    in_force: Spec
    candidate: Spec | None = None


def revision_id(spec: Spec) -> str:
    """Names the weights and their arithmetic. Manifests hold it in `rollout.accept`, so it must never change."""
    target = spec.target
    return "rev-" + digest([spec.runtime, target.model, target.revision, target.dtype, target.quantization])[:10]


def held_fields(spec: Spec) -> dict[str, Any]:
    """The part of a spec that waits with its revision, as a manifest."""
    live: dict[str, Any] = dict.fromkeys(_LIVE_FIELDS, True) | _LIVE_SUBFIELDS
    fields = spec.model_dump(mode="json", by_alias=True, exclude=live, exclude_defaults=True)
    return {name: value for name, value in fields.items() if value != {}}


def with_live_fields(held: Spec, spec: Spec) -> Spec:
    """The revision of `held`, run as `spec` says."""
    live = {name: value for name, value in spec if name in _LIVE_FIELDS}
    for part, names in _LIVE_SUBFIELDS.items():
        subfields = {name: value for name, value in getattr(spec, part) if name in names}
        live[part] = getattr(held, part).model_copy(update=subfields)
    k = min(spec.speculation.k, held.speculation.max_k)
    return held.model_copy(update=live | {"speculation": live["speculation"].model_copy(update={"k": k})})


def attempt_key(candidate: Spec) -> str:
    """A digest of all that a new revision's pods are made from."""
    return digest([held_fields(candidate), candidate.api_key_secret])


def choose_specs(spec: Spec, applied: Spec | None, state: PolicyState, *, has_ready_pod: bool) -> Specs:
    """`applied` is the spec that the replicas were last made from. One that has never served is simply replaced."""
    if spec.rollout.canary and not spec.gateway:
        spec = spec.model_copy(update={"gateway": Gateway()})
    if applied is None or revision_id(applied) == revision_id(spec):
        return Specs(spec)
    serving = state.revision.serving
    is_promoted = serving is not None and serving.id == revision_id(spec)
    # Of a resource that an older release has scaled to zero, only its measurements tell.
    has_served = serving is not None or has_ready_pod or state.evidence.decoded_at > 0
    if is_promoted or not has_served:
        return Specs(spec)
    return Specs(with_live_fields(applied, spec), spec)

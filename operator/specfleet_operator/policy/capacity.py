"""Learns the throughput that one replica can carry within the SLO.

Near saturation, latency gives little warning, so scale-down relies on what was measured before.
"""

from typing import Any

from specfleet_api.resource import RuntimeName, Spec
from specfleet_operator.kube.manifests import digest
from specfleet_operator.policy.acceptance import acceptance_rate
from specfleet_operator.policy.demand import SLO_AIM, Demand
from specfleet_operator.policy.state import (
    AcceptanceStats,
    Capacity,
    FallbackCause,
    PolicyState,
    ScaleState,
    TrafficStats,
)
from specfleet_operator.policy.traffic import backlog_growing, backlog_shrinking, objectives, tokens_per_replica_s

ACCEPTANCE_STEP = 0.25
"""The width of a regime: a band of acceptance rates that share one learnt capacity."""
SETTLE_S = 30
"""Nothing is learnt for this long after a change of regime, while the smoothed throughput is still the last one's."""
OVERLOAD_MEMORY_S = 12 * 3600
"""How long an overload is remembered. Then fewer replicas are tried again, since requests may have become cheaper."""
_FLEET_SETTINGS: dict[str, Any] = {
    "autoscaling": True,
    "control": True,
    "cost": True,
    "replicas": True,
    "rollout": True,
    "storage_secret": True,
    "gateway": {"replicas"},
    "speculation": {"unload_after"},
}
"""The fields of the spec that do not affect one replica's capacity. A change to any other discards what was learnt."""


def follow_regime(spec: Spec, stats: AcceptanceStats, state: PolicyState, now: float) -> ScaleState:
    """Sets the present regime, and forgets the capacities that no longer hold."""
    scale = state.scale
    k_state = state.depth
    if not objectives(spec):
        return scale.replace(basis="", capacities={}, regime=0)
    basis = _basis(spec, state.unload.active)
    if basis != scale.basis:
        scale = scale.without_timers().replace(basis=basis, capacities={}, regime_at=now)
    # Where a draft gains nothing the engines leave it out by themselves, so that fallback changes no capacity.
    in_fallback = k_state.ceiling == 0 or (k_state.k == 0 and k_state.rest is not FallbackCause.NO_GAIN)
    rate = acceptance_rate(stats)
    regime = 0 if in_fallback or rate is None else round(rate / ACCEPTANCE_STEP)
    regime_at = scale.regime_at if regime == scale.regime else now
    capacities = {
        key: known if now - known.strained_at < OVERLOAD_MEMORY_S else known.replace(strained=None)
        for key, known in scale.capacities.items()
    }
    return scale.replace(regime=regime, regime_at=regime_at, capacities=capacities)


def _basis(spec: Spec, unloaded: bool) -> str:
    """A digest of what a replica's capacity depends on. One without the draft has more room for requests."""
    settings = spec.model_dump(mode="json", exclude=_FLEET_SETTINGS)
    for name in ("adapters", "adapter_slots", "max_adapter_rank"):  # stored digests leave them out
        del settings["target"][name]
    if spec.target.slots:
        settings["adapters"] = [spec.target.slots, spec.target.max_adapter_rank]
    if spec.draft:
        del settings["draft"]["learning"]
    if spec.runtime is RuntimeName.SPECFLEET:  # it takes none of these, and stored digests leave them out
        del settings["runtime"], settings["vllm"], settings["target"]["pipeline_parallel"]
    return digest(settings | {"draft": None} if unloaded else settings)


def learn_capacity(demand: Demand, traffic: TrafficStats, scale: ScaleState, now: float) -> ScaleState:
    """Raises the capacity to a throughput that was well within the SLO, and lowers it to one that put that at risk."""
    if now - scale.regime_at < SETTLE_S:
        return scale
    tokens_per_s = tokens_per_replica_s(traffic)
    if demand.slo_ratio is None or tokens_per_s is None or backlog_shrinking(traffic):
        return scale
    known = scale.capacity
    if demand.at_risk:
        if known.proven:
            known = known.replace(proven=min(known.proven, tokens_per_s))
    elif demand.slo_ratio <= SLO_AIM and not backlog_growing(traffic):
        known = known.replace(proven=max(known.proven or 0, tokens_per_s))
        if known.strained:
            known = known.replace(strained=max(known.strained, tokens_per_s))
    return _with_capacity(scale, known)


def record_overload(traffic: TrafficStats, scale: ScaleState, now: float) -> ScaleState:
    """Notes the throughput at which the load has just added replicas."""
    tokens_per_s = tokens_per_replica_s(traffic)
    if not scale.basis or tokens_per_s is None:
        return scale
    return _with_capacity(scale, scale.capacity.replace(strained=tokens_per_s, strained_at=now))


def _with_capacity(scale: ScaleState, known: Capacity) -> ScaleState:
    return scale.replace(capacities=scale.capacities | {scale.regime: known})

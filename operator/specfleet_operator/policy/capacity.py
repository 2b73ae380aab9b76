"""What one replica can carry within the SLO. Near saturation latency gives little warning, so it is remembered."""

from typing import Any

from specfleet_api.resource import Spec
from specfleet_operator.observe.snapshot import digest
from specfleet_operator.policy.acceptance import acceptance
from specfleet_operator.policy.demand import AIM, Demand
from specfleet_operator.policy.state import AcceptanceStats, Capacity, FallbackState, KState, Scale, TrafficStats
from specfleet_operator.policy.traffic import draining, filling, objectives, served

ACCEPTANCE_STEP = 0.25
SETTLE_S = 30
"""For this long the smoothed throughput is still that of the last regime."""
STRAIN_LASTS_S = 12 * 3600
"""Then fewer replicas are tried again, since the requests may have become cheaper."""
_FLEET_SETTINGS: dict[str, Any] = dict.fromkeys(("autoscaling", "control", "replicas", "rollout"), True)
_FLEET_SETTINGS["gateway"] = {"replicas"}


def follow_regime(spec: Spec, evidence: AcceptanceStats, depth: KState, scale: Scale, now: float) -> Scale:
    if not objectives(spec):
        return scale.but(basis="", capacities={}, regime=0)
    if (basis := digest(spec.model_dump(mode="json", exclude=_FLEET_SETTINGS))) != scale.basis:
        scale = scale.untimed().but(basis=basis, capacities={}, regime_at=now)
    # Where a draft gains nothing the engines leave it out by themselves, so that fallback changes no capacity.
    resting = depth.ceiling == 0 or (depth.k == 0 and depth.rest is not FallbackState.NO_GAIN)
    rate = acceptance(evidence)
    regime = 0 if resting or rate is None else round(rate / ACCEPTANCE_STEP)
    capacities = {
        key: known if now - known.strained_at < STRAIN_LASTS_S else known.but(strained=None)
        for key, known in scale.capacities.items()
    }
    return scale.but(regime=regime, regime_at=scale.regime_at if regime == scale.regime else now, capacities=capacities)


def learn(demand: Demand, flow: TrafficStats, scale: Scale, now: float) -> Scale:
    if now - scale.regime_at < SETTLE_S:
        return scale
    if demand.strain is None or (rate := served(flow)) is None or draining(flow):
        return scale
    known = scale.capacity
    if demand.at_risk:
        known = known.but(proven=known.proven and min(known.proven, rate))
    elif demand.strain <= AIM and not filling(flow):
        known = known.but(proven=max(known.proven or 0, rate), strained=known.strained and max(known.strained, rate))
    return _with(scale, known)


def outgrown(flow: TrafficStats, scale: Scale, now: float) -> Scale:
    """Notes that the load has just added replicas."""
    if not scale.basis or (rate := served(flow)) is None:
        return scale
    return _with(scale, scale.capacity.but(strained=rate, strained_at=now))


def _with(scale: Scale, known: Capacity) -> Scale:
    return scale.but(capacities=scale.capacities | {scale.regime: known})

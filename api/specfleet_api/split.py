"""What gateways tell the operator of the requests that they split between a canary and the stable replicas."""

from enum import StrEnum


class SplitOutcome(StrEnum):
    """The label `outcome` of `metrics.SPLIT`. A request that neither side answers has none."""

    CANARY = "canary"
    STABLE = "stable"
    REJECTED = "rejected"
    """The stable side has answered what the canary called invalid, or had too short a context for."""
    UNKNOWN_MODEL = "unknown_model"
    """The stable side has answered to the name of a model or an adapter that no canary has."""

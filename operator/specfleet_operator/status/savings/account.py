"""Brings `status.savings` up to date with one pass.

Devices are used all the time, but a quiet resource must not be written all the time. So the ledger holds the devices
and the price last seen, and is left alone until they change, there is traffic, or an hour has passed.
"""

from specfleet_api.resource import Spec
from specfleet_api.savings import Holding, Savings
from specfleet_operator.kube.manifests import digest
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.state import Decision
from specfleet_operator.status.savings.figures import HOUR_S, moment, rounded
from specfleet_operator.status.savings.ledger import advance, set_price
from specfleet_operator.status.savings.speculation import credit, judge_memory, unmeasured_s

QUIET_S = 3600
"""A quiet resource that holds devices, or is below its peak, is counted this often."""
PEAK_MEMORY_S = 30 * 86400
"""A peak that is not reached again for this long is forgotten. Nobody would size a fleet by it."""


def account(
    spec: Spec, observed: Observation, decision: Decision, previous: Savings | None, *, now: float, written: bool
) -> Savings | None:
    """Returns None until a pod has held a device. `written` says that the status is to be written anyway."""
    stored = previous or Savings(since=moment(now), until=moment(now))
    serving = [pod for pod in (*observed.pods, *observed.trial_pods, *observed.canary_pods) if pod.ready]
    credits = credit(serving, decision.state.learning)
    elapsed_s = max(0, now - stored.until.timestamp())
    missed_s = unmeasured_s(serving, elapsed_s, was_serving=stored.meter.serving, now=now)

    savings = advance(stored, now, credits)
    savings = set_price(savings, spec.cost.hourly_price if spec.cost else None)
    savings = _with_devices(savings, spec, observed, decision, now)
    if previous is None and not savings.meter.holding.total:
        return None
    models = decision.state.evidence.models
    memory = judge_memory(stored.draft_memory if stored.meter.models == models else None, observed.drafting)
    savings = savings.model_copy(
        update={
            "unmeasured_hours": rounded(stored.unmeasured_hours + missed_s / HOUR_S),
            "draft_memory": memory if spec.draft and not spec.pool else None,
            "meter": savings.meter.model_copy(update={"serving": credits.busy_s > 0, "models": models}),
        }
    )
    holding = stored.meter.holding
    is_due = elapsed_s >= QUIET_S and holding.total + holding.below_peak > 0
    changed = previous is None or credits.busy_s > 0 or _rates(savings) != _rates(stored)
    return savings if written or changed or is_due else stored


def _rates(savings: Savings) -> object:
    """What the time to come is counted by."""
    return savings.meter.holding, savings.meter.serving, savings.hourly_price


def _with_devices(savings: Savings, spec: Spec, observed: Observation, decision: Decision, now: float) -> Savings:
    """Notes the devices in use, and the peak. Only replicas that are asked for and have their devices raise that."""
    devices = observed.devices
    wanted = decision.replicas * (spec.target.ranks if spec.device == "cuda" else 1)
    replicas = min(wanted, devices.engines)

    meter = savings.meter
    shape = digest([spec.target.model, spec.device, spec.target.ranks])
    peak = savings.peak_devices
    peak_time = meter.peak_time
    # A fleet that was at its peak has been there until now.
    if peak_time is None or meter.holding.replicas >= peak:
        peak_time = moment(now)
    if replicas >= peak or shape != meter.shape or now - peak_time.timestamp() > PEAK_MEMORY_S:
        peak = replicas
        peak_time = moment(now)
    holding = Holding(
        replicas=replicas,
        rollouts=devices.engines - replicas,
        draft_pool=devices.draft_pool,
        training=devices.training,
        below_peak=max(0, peak - max(wanted, devices.engines)),  # a replica that finds no node is no saving
    )
    meter = meter.model_copy(update={"holding": holding, "peak_time": peak_time, "shape": shape})
    return savings.model_copy(update={"peak_devices": peak, "meter": meter})

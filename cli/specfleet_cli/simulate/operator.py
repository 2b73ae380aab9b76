"""One modelled fleet under the operator's own `decide`, which sees only what real pods would export."""

import math

import numpy as np

from specfleet_api.metrics import REQUEST_BUCKETS_S, TOKEN_BUCKETS_S
from specfleet_api.resource import Spec
from specfleet_cli.simulate.fleet import FIRST_TOKEN_SPREAD, PER_TOKEN_SPREAD, STEP_S, Moment, Setup, share_within
from specfleet_cli.simulate.replica import PROBE_SHARE, Array, step_tokens
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.state import Change, PolicyState
from specfleet_operator.runtimes.reading import Histogram, Reading, ReplicaLoad, SpeculationCounts, Traffic

INTERVAL_S = 5
"""The operator's default time between passes."""
_PROBE_TRIALS_PER_S = 32
"""The trials that a probing replica reports."""
_EPOCH_S = 1e6
"""Added to the simulation's times, which start below 0, since the policy takes 0 for long ago."""


class OperatorController:
    """A `Controller` of one fleet. It turns the model into readings, and passes them to `decide`."""

    fleets = 1

    def __init__(self, setup: Setup, max_replicas: int) -> None:
        self._replica = setup.replica
        self._random = np.random.default_rng([setup.seed, 1])
        slo = {"timeToFirstToken": setup.first_token_s, "timePerOutputToken": setup.per_token_s}
        self._spec = Spec.model_validate(
            {
                "target": {"model": "target"},
                "draft": {"model": "draft"},
                "batching": {"maxSequences": setup.replica.max_sequences},
                "slo": {name: f"{round(1000 * seconds, 3):g}ms" for name, seconds in slo.items()},
                "autoscaling": {"maxReplicas": max_replicas, "scaleDownDelay": f"{setup.scale_down_delay_s}s"},
            }
        )
        self._state = PolicyState()
        self._k = self._spec.speculation.k
        self._moments: list[Moment] = []
        self.decisions: list[tuple[float, Change]] = []
        self.k_history: list[tuple[float, int]] = []

    def engine(self, requests: Array, ready: Array, acceptance: float) -> tuple[Array, float]:
        batch = min(max(requests.item(), 1), self._replica.max_batch(np.zeros(1)).item())
        k = self._replica.adaptive_depth(batch, self._k, acceptance)
        if k:
            return np.array([k]), 1
        # A replica that chooses not to draft probes by itself. In fallback, only one of the replicas does.
        probing_share = 1 if self._k else 1 / ready.item()
        return np.array([k]), 1 - PROBE_SHARE * probing_share

    def replicas(self, moment: Moment) -> Array:
        self._moments.append(moment)
        if moment.now % INTERVAL_S:
            return moment.replicas
        count = int(moment.replicas.item())
        ready = int(moment.ready.item())
        reading = self._reading(moment)
        self._moments.clear()
        pods = [Pod(str(index), reading=reading) for index in range(ready)]
        pods += [Pod(str(index), ready=False) for index in range(ready, count)]
        observed = Observation(tuple(pods), {"Deployment": {"spec": {"replicas": count}}})
        decision = decide(self._spec, observed, self._state, _EPOCH_S + moment.now)
        self._state = decision.state
        self._k = decision.policy.k
        self.decisions += [(moment.now, change) for change in decision.changes]
        self.k_history.append((moment.now, self._k))
        return np.array([decision.replicas])

    def _reading(self, last: Moment) -> Reading:
        """What each ready pod reports. Counts are sampled for the fleet, and then shared out."""
        replica = self._replica
        pods = last.ready.item()
        seconds = STEP_S * len(self._moments)
        arrived = sum(moment.arrived.item() for moment in self._moments)
        finished = sum(moment.finished.item() for moment in self._moments)
        tokens = finished * replica.output_tokens
        k = last.k.item()
        batch = max(1, last.running.item())
        steps = tokens / step_tokens(last.acceptance, k).item()
        levels = tuple(steps * last.acceptance**level * (level < k) for level in range(max(1, self._k)))
        probes = _PROBE_TRIALS_PER_S * seconds * (1 if self._k else 1 / pods)
        trials = round(pods * (sum(levels) or probes))
        plain_s, step_s = replica.step_s(np.asarray(batch), np.array([0, k])).tolist()
        hits = self._random.binomial(trials, last.acceptance)
        first_token = self._histogram(
            REQUEST_BUCKETS_S, last.first_token_s, FIRST_TOKEN_SPREAD, each=finished, pods=pods
        )
        per_token = self._histogram(TOKEN_BUCKETS_S, last.per_token_s, PER_TOKEN_SPREAD, each=finished, pods=pods)
        return Reading(
            load=ReplicaLoad(replica.kv_usage(last.running, last.k).item(), round(batch), round(last.waiting.item())),
            work=SpeculationCounts(trials / pods, hits / pods, steps * step_s / batch, tokens * plain_s / batch),
            level_cost=replica.level_cost(batch),
            levels=levels,
            traffic=Traffic(
                seconds=seconds,
                arrived=arrived,
                finished=finished,
                tokens=tokens,
                first_token=first_token,
                per_token=per_token,
            ),
        )

    def _histogram(self, bounds: list[float], median_s: Array, spread: float, *, each: float, pods: int) -> Histogram:
        """One pod's share of a histogram that is sampled for `each` requests on each of `pods`."""
        shares = np.diff(share_within(np.array(bounds), median_s, spread), prepend=0, append=1)
        counts = self._random.multinomial(round(each * pods), shares) / pods
        # An empty bucket matters only as the lower bound of the next.
        wanted = (counts > 0) | (np.roll(counts, -1) > 0)
        return dict(zip(np.array([*bounds, math.inf])[wanted].tolist(), counts[wanted].tolist(), strict=True))

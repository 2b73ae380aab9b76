"""Builders, and a fleet that drives the real `decide` through time."""

import json

from specfleet_api.resource import SpeculativeDeployment
from specfleet_api.status import Status
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.runtimes.reading import Reading, ReplicaLoad, SpeculationCounts
from specfleet_operator.status.build import Outcome, build_status

IDLE = ReplicaLoad(0, 0, 0)


def resource(status=None, **spec):
    """A resource with a target and a draft on a CPU, and these fields of the spec."""
    return SpeculativeDeployment.model_validate(
        {
            "metadata": {"name": "chat", "namespace": "team", "uid": "uid-1", "generation": 3},
            "spec": {"target": {"model": "org/big"}, "draft": {"model": "org/small"}, "device": "cpu"} | spec,
            "status": status or {},
        }
    )


def pod(name="a", rate=None, trials=200, cost=0.05, load=IDLE, gain=2, levels=None, traffic=None, **fields):
    """A ready pod whose last scrape showed this acceptance rate, level cost, load and speed-up (`gain`)."""
    work = SpeculationCounts() if rate is None else SpeculationCounts(trials, round(trials * rate), 4, 4 * gain)
    return Pod(name, uid=name, **{"reading": Reading(load, work, cost, levels=levels, traffic=traffic)} | fields)


class Fleet:
    """One resource's spec and policy state, on a clock that only `run` advances."""

    def __init__(self, **spec):
        self.fields = spec
        self.state = PolicyState()
        self.now = 1_000_000.0
        self.changes = []
        self.alerts = ()
        self.run(1)

    def edit(self, **spec):
        self.fields |= spec

    def run(self, passes, *pods, interval=5, **observed):
        """Returns the actions taken. The state goes through JSON each time, as it does through the status."""
        made = []
        for _ in range(passes):
            self.now += interval
            self.observed = Observation(pods, alerts=self.alerts, **observed)
            self.decision = decide(resource(**self.fields).spec, self.observed, self.state, self.now)
            self.state = PolicyState.load(Status(state=json.loads(json.dumps(self.decision.state.to_stored()))))
            made += self.decision.changes
        self.changes += made
        return [change.action for change in made]

    @property
    def k(self):
        return self.decision.policy.k

    @property
    def replicas(self):
        return self.decision.replicas

    def status(self):
        """The status that the last pass would write."""
        return build_status(resource(**self.fields), self.observed, self.decision, Outcome("engine:1"), now=self.now)

    def condition(self, kind):
        return next((condition for condition in self.status().conditions if condition.type == kind), None)

    def probers(self, *names):
        return [name for name in names if self.decision.policy_for(name).probe]

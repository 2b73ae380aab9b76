"""A simulation of replicas and of the trainer Job, which answer the real `decide`."""

import math
import random
from dataclasses import dataclass, replace

from specfleet_api.goodput import speedup
from specfleet_api.learning import RoundReport, StoreReport
from specfleet_api.settings import DraftChoice
from specfleet_operator.observe.snapshot import Pod, TrainerJob
from specfleet_operator.runtimes.reading import CaptureState, Reading, ReplicaLoad, SpeculationCounts, Traffic
from tests.support.operator import Fleet, resource

BASE = DraftChoice("org/small")
LEARNING = {"store": {"claimName": "drafts"}, "roundTokens": 5000}
INTERVAL_S = 5


def version_of(draft):
    return int(draft.learned.rpartition("v")[2] or 0)


@dataclass
class Replica:
    draft: DraftChoice
    bias: float
    """By how much its measured speed-up is off, for as long as it lives."""
    restarts: int = 0


class LearningFleet(Fleet):
    """`rates` holds each draft's true acceptance, by version or by model. `held_out` overrides it for the trainer."""

    def __init__(self, rates, *, replicas=1, noise=0.05, seed=0, learning=LEARNING, **spec):
        self.rates = rates
        self.held_out = {}
        self.noise = noise
        self.random = random.Random(seed)
        self.busy = True
        self.store = StoreReport(promoted=0, versions=(), new_tokens=0)
        self.job_failure = None
        self.job_hangs = False
        self.seen = {}
        self.drift = 0
        self.pods = {name: self.replica(BASE) for name in "abcd"[:replicas]}
        self.extra = None
        super().__init__(draft={"model": BASE.model, "learning": learning}, replicas=replicas, **spec)

    def replica(self, draft):
        return Replica(draft, math.exp(self.random.gauss(0, 2 * self.noise)))

    def learn(self, **settings):
        self.edit(draft=self.fields["draft"] | {"learning": self.fields["draft"]["learning"] | settings})

    def step(self):
        self.drift = 0.9 * self.drift + self.random.gauss(0, self.noise / 2)
        pods = [self._scrape(name, replica) for name, replica in self.pods.items()]
        trial_pods = (self._scrape("extra", self.extra),) if self.extra else ()
        actions = self.run(1, *pods, interval=INTERVAL_S, trial_pods=trial_pods, trainer=self._job(), **self.seen)
        for name, draft in self.decision.swaps.items():
            self.pods[name].draft = draft
        if self.fields.get("runtime") == "vLLM":
            self._roll()
        return actions

    def play(self, seconds):
        return [action for _ in range(seconds // INTERVAL_S) for action in self.step() if not action.endswith("K")]

    def until(self, *actions, within_s=3600):
        """Plays until one of these actions, and returns that decision."""
        for _ in range(within_s // INTERVAL_S):
            if set(self.step()) & set(actions):
                return next(change for change in reversed(self.changes) if change.action in actions)
        raise AssertionError(f"no {actions} in {self.changes}")

    @property
    def versions(self):
        return [version_of(replica.draft) for replica in self.pods.values()]

    def _rate(self, draft):
        return self.rates[version_of(draft) if draft.model == BASE.model else draft.model]

    def _scrape(self, name, replica):
        policy = self.decision.policy_for(name)
        rate = self._rate(replica.draft)
        trials = 200 if policy.k else 10 * policy.probe
        hits = round(self.random.gauss(trials * rate, math.sqrt(trials * rate * (1 - rate))))
        gain = speedup(rate, policy.k, 0.05) * replica.bias * math.exp(self.drift + self.random.gauss(0, self.noise))
        work = SpeculationCounts(trials, min(trials, max(0, hits)), 4, 4 * gain) if self.busy else SpeculationCounts()
        tokens = 250 * self.busy
        traffic = Traffic(seconds=INTERVAL_S, finished=4 * self.busy, tokens=tokens, captured_tokens=tokens)
        load = ReplicaLoad(0.1, int(self.busy), 0)
        reading = Reading(load, work, 0.05, policy, traffic=traffic, draft=replica.draft, capture=CaptureState("on"))
        return Pod(name, uid=name, restarts=replica.restarts, reading=reading)

    def _job(self):
        """The Job takes 5 s for a sync, and a minute for a round."""
        learning = self.state.learning
        task = learning.task
        if task is None:
            return None
        if self.job_hangs or (task.version and self.now - task.started_at < 60):
            return TrainerJob(task.id)
        if self.job_failure:
            return TrainerJob(task.id, failure=self.job_failure)
        if task.version is None:
            self.store = replace(self.store, promoted=learning.promoted) if learning.adopted else self.store
            return TrainerJob(task.id, self.store)
        self.store = replace(self.store, versions=(*self.store.versions, task.version))
        self.rates.setdefault(task.version, self.rates[task.parent])
        before, after = (self.held_out.get(each, self.rates[each]) for each in (task.parent, task.version))
        return TrainerJob(task.id, RoundReport(5000, 500, before, after, margin=0.02))

    def _roll(self):
        """Under vLLM, new pods take the drafts."""
        trial = self.state.trial
        if not self.decision.trial_replicas:
            self.extra = None
        elif self.extra is None:
            self.extra = self.replica(trial.challenger)
        wanted = trial.incumbent if trial else self.state.learning.version_of(resource(**self.fields).spec.draft.choice)
        for replica in self.pods.values():
            replica.draft = wanted

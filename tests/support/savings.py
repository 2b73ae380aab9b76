"""A resource whose status the operator's own code keeps, on a clock that only `run` advances."""

import json
from dataclasses import replace

from specfleet_operator.observe.snapshot import Devices, Observation
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.runtimes.reading import SavingsCounts, SpeculationCounts
from specfleet_operator.status.build import Outcome, build_status
from tests.support.operator import pod, resource

HOUR_S = 3600
DAY_S = 24 * HOUR_S


def working(name="a", busy=0, draft=0, lookup=0, kv_share=0.1, **fields):
    """A pod that is in steps for this share of the time, and saves these shares of it. Its counts are a second's."""
    idle = pod(name, **fields)
    counts = SavingsCounts(busy, max(0, draft), max(0, -draft), lookup_saved_s=lookup, seconds=1)
    work = SpeculationCounts(decode_s=busy, plain_s=busy + draft + lookup)
    return replace(idle, reading=replace(idle.reading, savings=counts, work=work, draft_kv_share=kv_share))


class Books:
    def __init__(self, *pods, devices=None, **spec):
        self.pods = pods
        self.devices = devices or Devices(engines=len(pods))
        self.spec = spec
        self.status = None
        self.writes = 0
        self.now = 1_780_000_000.0
        self.run(0)

    @property
    def resource(self):
        return resource(self.status, **self.spec)

    @property
    def savings(self):
        return self.resource.status.savings

    def scale(self, replicas, **work):
        self.spec["replicas"] = replicas
        self.pods = [working(str(number), **work) for number in range(replicas)]
        self.devices = Devices(engines=replicas)
        self.run(0)

    def run(self, seconds, interval=60):
        """Makes passes for so long, or for 0 seconds one pass at once."""
        interval = min(interval, seconds)
        for _ in range(round(seconds / interval) if seconds else 1):
            self.now += interval
            deployment = self.resource
            observed = Observation(tuple(_over(each, interval) for each in self.pods), devices=self.devices)
            decision = decide(deployment.spec, observed, PolicyState.load(deployment.status), self.now)
            status = build_status(deployment, observed, decision, Outcome("engine:1"), now=self.now)
            self.writes += status != deployment.status
            self.status = json.loads(json.dumps(status.to_manifest()))
        return self.savings


def _over(pod, seconds):
    def scaled(counts):
        return counts and type(counts)(*(seconds * value for value in vars(counts).values()))

    reading = pod.reading
    return replace(pod, reading=replace(reading, savings=scaled(reading.savings), work=scaled(reading.work)))

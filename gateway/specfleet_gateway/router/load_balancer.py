"""Which replica gets a request: the one with the least of its prompt to compute, among those that have room."""

import math
import random
from collections import OrderedDict
from collections.abc import Sequence
from statistics import fmean

from specfleet_gateway.router.replica import Replica
from specfleet_gateway.util.prefix_hash import TOKEN_BYTES, PrefixHashes

_FULL_KV, _LONG_QUEUE = 0.9, 2
_LOAD_SHARE, _LOAD_SLACK = 1.25, 1
"""A replica is passed over when it has more requests than this share of the mean, plus the slack."""
_COMMON_FORKS, _FORKS_KEPT = 3, 4096
"""A prefix is common, as a system prompt is, once so many prompts have gone on from it in ways that nobody held."""
_INTAKE_WEIGHT = 0.25
"""For a common prefix, what a replica has lately had to compute counts against it. Otherwise one cache would draw every
conversation, and the others would stay empty.
"""


def crowded(replica: Replica) -> bool:
    return replica.report.kv_usage >= _FULL_KV or replica.report.waiting > _LONG_QUEUE


class Placement:
    def __init__(self) -> None:
        self._turnovers = 0.0
        """How many times over the fleet's caches have been filled. Intake fades on this clock."""
        self._forks: OrderedDict[int, int] = OrderedDict()

    def choose(self, replicas: Sequence[Replica], marks: PrefixHashes) -> Replica:
        roomy = [replica for replica in replicas if not crowded(replica)] or replicas
        most = _LOAD_SHARE * fmean(replica.load for replica in roomy) + _LOAD_SLACK
        missing = {replica: _missing(replica, marks) for replica in roomy if replica.load <= most}
        weight = _INTAKE_WEIGHT if self._forks_from_common(marks, marks.size_bytes - min(missing.values())) else 0
        ranks = {one: (size + weight * self._intake(one), one.load, self._intake(one)) for one, size in missing.items()}
        chosen = min(ranks, key=lambda one: (ranks[one], random.random()))
        capacity_bytes = TOKEN_BYTES * sum(replica.report.capacity_tokens for replica in replicas)
        chosen.intake = self._intake(chosen) + missing[chosen], self._turnovers
        self._turnovers += missing[chosen] / max(1, capacity_bytes)
        return chosen

    def _forks_from_common(self, marks: PrefixHashes, held_bytes: int) -> bool:
        if not held_bytes or held_bytes == max(marks.digests):
            return False
        count = self._forks[marks.digests[held_bytes]] = self._forks.pop(marks.digests[held_bytes], 0) + 1
        if len(self._forks) > _FORKS_KEPT:
            self._forks.popitem(last=False)
        return count >= _COMMON_FORKS

    def _intake(self, replica: Replica) -> float:
        size_bytes, then = replica.intake
        return size_bytes * math.exp(then - self._turnovers)


class RoundRobin(Placement):
    """Takes no account of prompts or load."""

    _turn = 0

    def choose(self, replicas: Sequence[Replica], marks: PrefixHashes) -> Replica:
        self._turn += 1
        return replicas[self._turn % len(replicas)]


def _missing(replica: Replica, marks: PrefixHashes) -> int:
    held = next((end for end, digest in reversed(marks.digests.items()) if digest in replica.prefixes), 0)
    return marks.size_bytes - held

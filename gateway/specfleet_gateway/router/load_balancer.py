"""Chooses the replica for a request."""

import hashlib
import math
import random
from collections import Counter, OrderedDict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary

from specfleet_gateway.router.replica import Replica
from specfleet_gateway.util.prefix_hash import TOKEN_BYTES, PrefixHashes

_R = TypeVar("_R", bound=Replica)

_SATURATED_KV_USAGE = 0.9
"""A replica is saturated once this share of its KV pages is in use."""
_MAX_WAITING = 2
"""A replica is saturated once more requests than this are in its queue."""
_LOAD_FACTOR = 1.25
"""Bounds the load: a replica is a candidate only while load <= _LOAD_FACTOR * mean_load + _LOAD_SLACK."""
_LOAD_SLACK = 1
"""Keeps that bound from excluding a replica for a single request when the fleet is nearly idle."""
_COMMON_PREFIX_FORKS = 3
"""A prefix is common, as a system prompt is, once this many prompts have continued it with uncached text."""
_MAX_TRACKED_PREFIXES = 4096
"""The size of the LRU table that counts those forks."""
_RECENT_PREFILL_WEIGHT = 0.25
"""For a common prefix, a replica's recent prefill load counts against it with this weight. Otherwise one cache would
attract every conversation, and the others would stay empty.
"""
_RECENT_CONVERSATIONS = 512
"""How many conversations `HashingBalancer` looks back on, to tell which prefixes are common."""
_FAIR_SHARE_RATIO = 0.5
"""There, a prefix is common once it has more than this share of the conversations that one replica should have."""
_PROBE_SHARE = 0.25
"""The replicas that have one draft together get at least this much of one replica's even share of requests."""


class LoadBalancer(Protocol):
    """A routing policy."""

    def choose(self, replicas: Sequence[_R], hashes: PrefixHashes) -> _R:
        """Picks one of `replicas`, which is never empty, for the prompt with these prefix hashes."""


def is_saturated(replica: Replica) -> bool:
    return replica.report.kv_usage >= _SATURATED_KV_USAGE or replica.report.waiting > _MAX_WAITING


class _PrefillLoad(NamedTuple):
    """The uncached prompt bytes that a replica had recently been sent, as of a reading of the turnover clock."""

    size_bytes: float = 0.0
    at_turnovers: float = 0.0


class PrefixAwareBalancer:
    """Picks the replica with the least of the prompt to prefill, among those that have room.

    cost = uncached_bytes + weight * recent_prefill_bytes, where the weight is 0 unless the cached prefix is a common
    one. Ties go to the lower load, then to the lower recent prefill load, and then to chance.
    """

    def __init__(self) -> None:
        self._turnovers = 0.0
        """How many times over the fleet's caches have been filled. Recent prefill load decays on this clock."""
        self._prefill_loads: WeakKeyDictionary[Replica, _PrefillLoad] = WeakKeyDictionary()
        self._forks: OrderedDict[int, int] = OrderedDict()

    def choose(self, replicas: Sequence[_R], hashes: PrefixHashes) -> _R:
        uncached_bytes = {replica: _uncached_bytes(replica, hashes) for replica in _candidates(replicas)}
        recent_bytes = {replica: self._recent_prefill_bytes(replica) for replica in uncached_bytes}
        forks = self._count_fork(hashes, cached_bytes=hashes.size_bytes - min(uncached_bytes.values()))
        weight = _RECENT_PREFILL_WEIGHT if forks >= _COMMON_PREFIX_FORKS else 0

        def rank(replica: _R) -> tuple[float, ...]:
            cost = uncached_bytes[replica] + weight * recent_bytes[replica]
            return cost, replica.load, recent_bytes[replica], random.random()

        chosen = min(uncached_bytes, key=rank)
        self._prefill_loads[chosen] = _PrefillLoad(recent_bytes[chosen] + uncached_bytes[chosen], self._turnovers)
        capacity_bytes = TOKEN_BYTES * sum(replica.report.capacity_tokens for replica in replicas)
        self._turnovers += uncached_bytes[chosen] / max(1, capacity_bytes)
        return chosen

    def _count_fork(self, hashes: PrefixHashes, cached_bytes: int) -> int:
        """Counts a prompt that goes on past its longest cached prefix, and returns how many have done so there.

        Returns 0 for a prompt that is not cached at all, or is cached up to its last hash.
        """
        if not cached_bytes or cached_bytes == max(hashes.digests):
            return 0
        digest = hashes.digests[cached_bytes]
        count = self._forks.pop(digest, 0) + 1
        self._forks[digest] = count
        if len(self._forks) > _MAX_TRACKED_PREFIXES:
            self._forks.popitem(last=False)
        return count

    def _recent_prefill_bytes(self, replica: Replica) -> float:
        """Returns the replica's prefill load, which decays by a factor of e in each turnover."""
        load = self._prefill_loads.get(replica, _PrefillLoad())
        return load.size_bytes * math.exp(load.at_turnovers - self._turnovers)


class HashingBalancer:
    """Gives each prefix a home by rendezvous hashing, for engines that do not report what they have cached.

    The key is the prompt's shortest prefix that is not common, which stays the same as a conversation grows. A prefix
    is common if conversations_with_it > max(_COMMON_PREFIX_FORKS, _FAIR_SHARE_RATIO * conversations / replicas).
    Gateways that see like traffic find the same key, and so the same home, and the same next one when that is full.

    All prompts may have their homes on a few replicas, as when they differ only after their last hash. Each draft that
    the others have then gets a request now and then, or the operator could neither see one recover nor compare two.
    """

    def __init__(self) -> None:
        self._conversations: OrderedDict[int, list[int]] = OrderedDict()
        """The digests of each recent conversation's latest prompt, by the last of them, oldest first."""
        self._conversations_with: Counter[int] = Counter()
        self._requests = 0
        self._last_request: Counter[str] = Counter()
        """By draft: the number of the last request that went to a replica with it."""

    def choose(self, replicas: Sequence[_R], hashes: PrefixHashes) -> _R:
        candidates = _candidates(replicas)
        self._requests += 1
        overdue = self._requests - len(replicas) / _PROBE_SHARE
        starved = [replica for replica in candidates if replica.draft and self._last_request[replica.draft] <= overdue]
        chosen = self._home(starved or candidates, hashes, fleet_size=len(replicas))
        self._last_request[chosen.draft] = self._requests
        return chosen

    def _home(self, candidates: Sequence[_R], hashes: PrefixHashes, fleet_size: int) -> _R:
        digests = list(hashes.digests.values())
        self._remember(digests)
        most = max(_COMMON_PREFIX_FORKS, _FAIR_SHARE_RATIO * len(self._conversations) / fleet_size)
        key = next((digest for digest in digests if self._conversations_with[digest] <= most), None)
        if key is None:  # The prompt is short, or every replica has it.
            return min(candidates, key=lambda replica: (replica.load, random.random()))
        return max(candidates, key=lambda replica: hashlib.blake2b(f"{key} {replica.name}".encode()).digest())

    def _remember(self, digests: list[int]) -> None:
        """Counts a prompt in place of those that it repeats or continues."""
        if not digests:
            return
        for digest in digests:
            self._forget(digest)
        self._conversations[digests[-1]] = digests
        self._conversations_with.update(digests)
        if len(self._conversations) > _RECENT_CONVERSATIONS:
            self._forget(next(iter(self._conversations)))

    def _forget(self, last_digest: int) -> None:
        for digest in self._conversations.pop(last_digest, ()):
            self._conversations_with[digest] -= 1
            if not self._conversations_with[digest]:
                del self._conversations_with[digest]


class RoundRobinBalancer:
    """Takes the replicas in turn, whatever the prompt and their load."""

    def __init__(self) -> None:
        self._turn = 0

    def choose(self, replicas: Sequence[_R], hashes: PrefixHashes) -> _R:
        self._turn += 1
        return replicas[self._turn % len(replicas)]


def _candidates(replicas: Sequence[_R]) -> list[_R]:
    """Leaves out the saturated replicas, unless all are, and then those whose load is over the bound."""
    available = [replica for replica in replicas if not is_saturated(replica)] or replicas
    max_load = _LOAD_FACTOR * fmean(replica.load for replica in available) + _LOAD_SLACK
    return [replica for replica in available if replica.load <= max_load]


def _uncached_bytes(replica: Replica, hashes: PrefixHashes) -> int:
    for prefix_bytes, digest in reversed(hashes.digests.items()):
        if digest in replica.prefixes:
            return hashes.size_bytes - prefix_bytes
    return hashes.size_bytes

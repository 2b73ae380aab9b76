"""Compares a canary's errors, latency and acceptance with those of the old pods, over the same time.

Each comparison is made in every pass, so it fails a canary early only on evidence far beyond the usual level.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from specfleet_api.split import SplitOutcome
from specfleet_operator.observe.snapshot import Pod
from specfleet_operator.policy.revision_state import Moments, Side
from specfleet_operator.runtimes.reading import SpeculationCounts, Traffic

MIN_REPLIES = 20
"""Each side must have made this many replies for a canary to pass."""
EXTRA_ERROR_RATE = 0.01
"""A canary may fail this much larger a share of its requests than the old pods."""
ACCEPTANCE_KEPT = 0.5
"""A canary must keep this share of the old pods' acceptance. A draft stops agreeing with a broken target."""
FIRST_TOKEN_ROOM = 2
"""The time to the first token, which follows the prompts, may grow by this many times `maxSlowdown`."""
_Z = 3.5
"""The standard errors by which a figure must be past its limit to end a canary early."""
_ERROR_CHANCE = 1e-4
"""Likewise, the most that the chance of so many errors on the canary's side may be."""
_MIN_SAMPLES = 5
_MIN_TOKENS = 8
"""A scrape with fewer tokens gives no sample of the time per token."""
_MIN_DEVIATION = 0.05
_MIN_TRIALS = 100
_MIN_ACCEPTANCE = 0.2
"""A draft that agrees less than this with the old target says nothing of the new one."""
_UNNOTICED_S = 0.05
"""This is added to each time to a first token, so that a few milliseconds make no large ratio."""
_HEAVIER = 1.25
"""A canary pod that makes this many times an old pod's tokens has had more than its share of the load."""


@dataclass(frozen=True)
class Finding:
    """One figure of both sides."""

    text: str
    is_worse: bool
    """Whether the canary's figure is past its limit."""
    is_certain: bool
    """Whether that cannot be noise."""


def add_scrapes(side: Side, pods: Sequence[Pod], *, warm: bool) -> Side:
    """Adds one pass's counts. Latency counts only once the canary's caches have had time to get `warm`."""
    for pod in pods:
        traffic = pod.reading.traffic
        if traffic and traffic.seconds:
            side = _add_counts(side, traffic, pod.reading.work or SpeculationCounts())
            side = _add_latencies(side, traffic) if warm else side
    return side


def _add_counts(side: Side, traffic: Traffic, work: SpeculationCounts) -> Side:
    return side.replace(
        pod_seconds=side.pod_seconds + traffic.seconds,
        replies=side.replies + traffic.finished,
        errors=side.errors if traffic.failed is None else (side.errors or 0) + traffic.failed,
        tokens=side.tokens + traffic.tokens,
        uncached_tokens=side.uncached_tokens + max(0, traffic.prompt_tokens - traffic.cached_tokens),
        trials=side.trials + work.trials,
        hits=side.hits + work.hits,
        decode_s=side.decode_s + work.decode_s,
        plain_s=side.plain_s + work.plain_s,
    )


def _add_latencies(side: Side, traffic: Traffic) -> Side:
    first_tokens = sum(traffic.first_token.values())
    if first_tokens and traffic.first_token_s:
        sample = Moments.of(math.log(traffic.first_token_s / first_tokens + _UNNOTICED_S))
        side = side.replace(first_token=side.first_token + sample)
    later_tokens = traffic.tokens - first_tokens
    if later_tokens < _MIN_TOKENS or not traffic.between_tokens_s:
        return side
    # By Little's law, the time that requests spent between tokens, for each second, is how many decoded at once.
    batch_size = max(1, traffic.between_tokens_s / traffic.seconds)
    stratum = min(64, round(2 * math.log2(batch_size)))
    sample = Moments.of(math.log(traffic.between_tokens_s / later_tokens))
    return side.replace(token_time=side.token_time | {stratum: side.token_time.get(stratum, Moments()) + sample})


def has_enough(old: Side, new: Side) -> bool:
    """Whether there has been enough traffic for a canary to pass. Latency that is measured must have its samples."""
    if min(old.replies, new.replies) < MIN_REPLIES:
        return False
    return not old.first_token.count or min(old.first_token.count, new.first_token.count) >= _MIN_SAMPLES


def compare(old: Side, new: Side, *, max_slowdown: float, same_draft: bool) -> list[Finding]:
    """The figures that both sides have. Without the `same_draft`, the old pods' lead in speed-up is set aside."""
    lead = 1 if same_draft else max(1, _speedup(old) / _speedup(new))
    findings = (
        _errors(old, new),
        _token_time(old, new, max_slowdown * lead),
        _first_token(old, new, max_slowdown * FIRST_TOKEN_ROOM),
        _acceptance(old, new),
    )
    return [finding for finding in findings if finding]


def compare_split(split: Mapping[SplitOutcome, float]) -> list[Finding]:
    """Finds the requests that only the old revision can answer. After a promotion, their clients would get errors."""
    rejected = split.get(SplitOutcome.REJECTED, 0)
    unknown = split.get(SplitOutcome.UNKNOWN_MODEL, 0)
    findings = (
        _lost_requests(
            rejected,
            rejected + split.get(SplitOutcome.CANARY, 0),
            "were invalid or too long for it, and the old pods answered them",
        ),
        _lost_requests(
            unknown,
            sum(split.values()),
            "name a model or an adapter that it lacks (keep the old name as target.servedName, or have clients name"
            " the resource)",
        ),
    )
    return [finding for finding in findings if finding]


def _lost_requests(lost: float, requests: float, why: str) -> Finding | None:
    if not lost:
        return None
    is_certain = requests >= MIN_REPLIES and _tail_bound(lost, requests, EXTRA_ERROR_RATE) < _ERROR_CHANCE
    return Finding(f"{lost:.0f} of {requests:.0f} requests {why}", lost / requests > EXTRA_ERROR_RATE, is_certain)


def _errors(old: Side, new: Side) -> Finding | None:
    """Old pods that count no errors, as those of an older release, leave the canary to be judged on its own."""
    if new.errors is None:
        return None
    old_errors = old.errors or 0
    old_requests = old.replies + old_errors
    new_requests = new.replies + new.errors
    if not (old_requests and new_requests):
        return None
    beside = "an unknown number" if old.errors is None else f"{old_errors:.0f} of {old_requests:.0f}"
    text = f"{new.errors:.0f} of {new_requests:.0f} requests failed, beside {beside}"
    limit = old_errors / old_requests + EXTRA_ERROR_RATE
    is_worse = new.errors / new_requests > limit
    share = new_requests / (old_requests + new_requests)
    is_certain = is_worse and _tail_bound(new.errors, new.errors + old_errors, share) < _ERROR_CHANCE
    return Finding(text, is_worse, is_certain and _tail_bound(new.errors, new_requests, limit) < _ERROR_CHANCE)


def _tail_bound(events: float, tries: float, chance: float) -> float:
    """Chernoff's bound on the probability of at least so many events."""
    rate = events / tries
    if rate <= chance:
        return 1
    divergence = rate * math.log(rate / chance)
    if rate < 1:
        divergence += (1 - rate) * math.log((1 - rate) / (1 - chance))
    return math.exp(-tries * divergence)


def _token_time(old: Side, new: Side, limit: float) -> Finding | None:
    """Compares each of the canary's batch sizes with the nearest of the old pods' that is no smaller.

    A batch beyond all of theirs is excused, as if time grew in step with it, only if the canary had more load. With
    the same load, a larger batch is the mark of a slower model.
    """
    old_count = sum(samples.count for samples in old.token_time.values())
    new_count = sum(samples.count for samples in new.token_time.values())
    if min(old_count, new_count, old.replies, new.replies) < _MIN_SAMPLES:
        return None
    log_ratio = 0.0
    weights: defaultdict[int, float] = defaultdict(float)  # of one sample, by the old pods' stratum
    for stratum, samples in new.token_time.items():
        share = samples.count / new_count
        nearest = _nearest(old.token_time, stratum)
        reference = sum((old.token_time[each] for each in nearest), Moments())
        excuse = max(0, stratum - min(nearest)) / 2 * math.log(2) if _has_more_load(old, new) else 0
        log_ratio += share * (samples.mean - reference.mean - excuse)
        for each in nearest:
            weights[each] += share / reference.count
    # Kish's effective count. The scrapes during one reply are alike, so there are no more samples than replies.
    effective = 1 / sum(old.token_time[each].count * weight**2 for each, weight in weights.items())
    error = math.hypot(
        _standard_error(old.token_time.values(), effective * min(1, old.replies / old_count)),
        _standard_error(new.token_time.values(), min(new_count, new.replies)),
    )
    return _slowdown("the time per token", log_ratio, error, limit)


def _nearest(strata: dict[int, Moments], stratum: int) -> list[int]:
    """Strata from this one upward, and then downward, until they hold enough samples."""
    taken: list[int] = []
    for each in sorted(strata, key=lambda each: (each < stratum, abs(each - stratum))):
        if sum(strata[one].count for one in taken) < _MIN_SAMPLES:
            taken.append(each)
    return taken


def _first_token(old: Side, new: Side, limit: float) -> Finding | None:
    """The limit grows with the prompt tokens that a canary's request finds in no cache."""
    old_count = min(old.first_token.count, old.replies)
    new_count = min(new.first_token.count, new.replies)
    if min(old_count, new_count) < _MIN_SAMPLES or _has_more_load(old, new):
        return None
    colder = max(1, (new.uncached_tokens / new.replies) / max(1, old.uncached_tokens / old.replies))
    error = math.hypot(_standard_error([old.first_token], old_count), _standard_error([new.first_token], new_count))
    return _slowdown("the time to the first token", new.first_token.mean - old.first_token.mean, error, limit * colder)


def _slowdown(what: str, log_ratio: float, error: float, limit: float) -> Finding:
    text = f"{what} is {math.exp(min(20, log_ratio)):.2f}x the old pods', with a limit of {limit:.2f}x"
    return Finding(text, log_ratio > math.log(limit), log_ratio - _Z * error > math.log(limit))


def _standard_error(strata: Collection[Moments], count: float) -> float:
    """Of a mean of `count` independent samples. It is widened for few degrees of freedom, as Student's t would be."""
    freedom = sum(samples.count for samples in strata) - len(strata)
    if freedom < 1:
        return math.inf
    deviation = math.sqrt(sum(samples.spread for samples in strata) / freedom)
    return max(_MIN_DEVIATION, deviation) / math.sqrt(count) * (1 + 4 / min(freedom, count))


def _acceptance(old: Side, new: Side) -> Finding | None:
    """Hits come in runs, so a reply counts for at most one independent trial in the error."""
    if min(old.trials, new.trials) < _MIN_TRIALS or min(old.replies, new.replies) < _MIN_SAMPLES:
        return None
    old_rate = min(1, old.hits / old.trials)
    new_rate = min(1, new.hits / new.trials)
    limit = ACCEPTANCE_KEPT * old_rate if old_rate >= _MIN_ACCEPTANCE else 0
    count = min(old.replies, new.replies, new.trials)
    is_certain = new_rate < limit and _tail_bound((1 - new_rate) * count, count, 1 - limit) < _ERROR_CHANCE
    return Finding(f"acceptance is {new_rate:.2f}, beside {old_rate:.2f}", new_rate < limit, is_certain)


def _has_more_load(old: Side, new: Side) -> bool:
    return new.tokens * old.pod_seconds > _HEAVIER * old.tokens * new.pod_seconds


def _speedup(side: Side) -> float:
    return side.plain_s / side.decode_s if side.decode_s and side.plain_s else 1

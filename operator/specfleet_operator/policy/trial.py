"""Compares two drafts by their speed on live traffic.

The measure is the speed-up over plain decoding, taken in pairs of turns. Where engines can swap drafts, one replica
alternates between the two, which cancels that replica's own speed. Any other replicas are the control, which cancels
changes in the traffic. Elsewhere an extra replica runs the challenger, and a pair is its turn beside the control's.
A paired t-test on the pairs gives the verdict.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from statistics import fmean, stdev

from specfleet_api.kube.conditions import true_condition
from specfleet_api.policy import Policy
from specfleet_api.resource import Spec
from specfleet_operator.causes import Setback
from specfleet_operator.kube.names import TRIAL_DEPLOYMENT
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.acceptance import uncertainty
from specfleet_operator.policy.learning_state import Tally, Trial, Turn
from specfleet_operator.policy.rollout import has_waited
from specfleet_operator.policy.state import AcceptanceStats, PolicyState

TURN_REPLIES = 8
"""A turn lasts for this many replies, and as many as run at once, so that turns are nearly independent."""
TURN_DECODE_S = 3
"""It also covers this much decoding."""
T_BY_PAIRS = {4: 5.841, 8: 3.499, 16: 2.947, 32: 2.744}
"""The only counts of pairs at which the test is made, with Student's t for a one-sided error of 0.5%.

So an equal draft passes for a faster one in at most 2% of trials.
"""
MIN_GAIN = 1.02
"""A smaller gain is not worth a promotion."""
NAMED_PAIRS = 8
NAMED_LIMIT_S = 180
"""A draft that the spec names takes over after so many pairs or so long, at the latest."""
IDLE_S = 30
"""A fleet that has not decoded for this long has no traffic."""
PAIR_LIMIT_S = 3600
"""A trial is given up if one pair takes this long."""
_MOVE_AFTER_S = 120
"""The trial moves to a busy replica once its own has been idle for this long."""
_MAX_CRASHES = 2


class Result(Enum):
    FASTER = auto()
    SLOWER = auto()
    EQUAL = auto()
    UNTRIED = auto()
    """It lacked traffic or a node, which says nothing of the challenger."""
    FAILED = auto()
    """The challenger does not load, or brings its replica down."""


@dataclass(frozen=True)
class Verdict:
    result: Result
    reason: str
    """With the numbers. It reads on from the challenger's name."""
    gain: float = 1
    """The challenger's speed over the incumbent's."""


def has_traffic(observed: Observation, stats: AcceptanceStats, now: float) -> bool:
    """Whether a trial would have anything to measure."""
    return now - stats.decoded_at < IDLE_S and any(pod.reading.traffic for pod in observed.ready)


def advance(trial: Trial, observed: Observation, now: float) -> tuple[Trial, Verdict | None]:
    """Adds one pass's counts, and gives the verdict once there is one."""
    trial, pod = _follow_pod(trial, observed, now)
    stopped = _obstacle(trial, pod, observed, now)
    if stopped:
        return trial, stopped
    if pod and Tally.of(pod.reading).decode_s:
        trial = trial.replace(decoded_at=now)
    pairs = len(trial.log_ratios)
    if pod and pod.ready and _runs(pod, trial, trial.challengers_turn):
        trial = _measure(trial, pod, observed, now)
    else:
        trial = trial.replace(settled=False)
    decided = _judge(trial) if len(trial.log_ratios) > pairs else None
    return trial, decided or _out_of_time(trial, now)


def _follow_pod(trial: Trial, observed: Observation, now: float) -> tuple[Trial, Pod | None]:
    """Finds the trial's pod, or chooses another. A pair is never split over two processes."""
    pods = [pod for pod in (observed.pods if trial.takes_turns else observed.trial_pods) if pod.current]
    pod = next((each for each in pods if each.name == trial.pod), None)
    able = [each for each in pods if not trial.takes_turns or (each.ready and each.reading.draft)]
    busiest = max(able, key=lambda each: Tally.of(each.reading).decode_s, default=None)
    neglected = now - trial.decoded_at > _MOVE_AFTER_S and busiest and Tally.of(busiest.reading).decode_s
    afresh = trial.replace(settled=False, turn=Turn(), first_turn=None)
    if busiest and busiest is not pod and (pod is None or neglected):
        return afresh.replace(pod=busiest.name, restarts=busiest.restarts, decoded_at=now), busiest
    if pod and pod.restarts != trial.restarts:
        return afresh.replace(restarts=pod.restarts, crashes=trial.crashes + 1), pod
    return trial, pod


def _obstacle(trial: Trial, pod: Pod | None, observed: Observation, now: float) -> Verdict | None:
    """Why the trial cannot go on."""
    if not trial.takes_turns and observed.trial_name_taken:
        return Verdict(Result.UNTRIED, "was not tried: another's Deployment has this resource's name with -trial")
    refused = true_condition(observed.children.get(TRIAL_DEPLOYMENT, {}).get("status", {}), "ReplicaFailure")
    if refused and pod is None:
        return Verdict(Result.UNTRIED, f"was not tried: the extra replica is refused: {refused.get('message', '')}")
    is_urgent = trial.is_named  # the spec's draft waits for it
    if pod is None:
        gives_up = is_urgent and now - trial.began_at > IDLE_S
        return Verdict(Result.UNTRIED, "was not tried: there is no pod for it") if gives_up else None
    if trial.crashes >= (1 if is_urgent else _MAX_CRASHES):
        return Verdict(Result.FAILED, f"may be why pod {pod.name} has restarted")
    attempt = pod.reading.attempt
    if attempt and attempt.error and attempt.draft == trial.draft_in_turn:
        result = Result.FAILED if trial.challengers_turn else Result.UNTRIED
        return Verdict(result, f"was not tried: pod {pod.name} cannot load {attempt.draft}: {attempt.error}")
    if trial.takes_turns:
        return None
    if pod.failure and (is_urgent or not isinstance(pod.failure, Setback)):
        return Verdict(Result.FAILED, f"was not tried: pod {pod.name} does not start: {pod.failure.message}")
    if pod.reading.draft and not _runs(pod, trial, challenger=True):
        return Verdict(Result.UNTRIED, f"was not tried: pod {pod.name} could not read it from the store")
    if pod.unschedulable is not None and (is_urgent or has_waited(pod, now)):
        return Verdict(Result.UNTRIED, f"was not tried: the extra replica finds no node: {pod.unschedulable}")
    return None


def _runs(pod: Pod, trial: Trial, challenger: bool) -> bool:
    """Whether the pod serves with the challenger, or with the incumbent. Its template fixes all that cannot swap."""
    wanted = trial.challenger if challenger else trial.incumbent
    draft = pod.reading.draft
    if trial.takes_turns:
        return draft == wanted and pod.reading.attempt is None
    return draft is not None and draft.learned == wanted.learned


def _measure(trial: Trial, pod: Pod, observed: Observation, now: float) -> Trial:
    if not trial.settled:
        is_start = not trial.challenger_total.decode_s and not trial.turn.own.decode_s
        return trial.replace(settled=True, decoded_at=now, began_at=now if is_start else trial.began_at)
    own = Tally.of(pod.reading)
    controls = [each for each in observed.ready if each is not pod and _runs(each, trial, challenger=False)]
    control = sum((Tally.of(each.reading) for each in controls), trial.turn.control)
    turn = Turn(own=trial.turn.own + own, control=control)
    trial = trial.replace(turn=turn)
    running = pod.reading.load.running if pod.reading.load else 0
    if not _is_full(turn.own, running):
        return trial
    if trial.takes_turns:
        return _end_turn(trial, now)
    if not _is_full(turn.control):
        return trial
    trial = trial.replace(
        challenger_total=trial.challenger_total + turn.own, incumbent_total=trial.incumbent_total + turn.control
    )
    return _end_pair(trial, _log_ratio(turn.own, turn.control), now)


def _is_full(tally: Tally, running: int = 0) -> bool:
    return tally.replies >= max(TURN_REPLIES, running) and tally.decode_s >= TURN_DECODE_S and tally.plain_s > 0


def _end_turn(trial: Trial, now: float) -> Trial:
    turn = trial.turn
    first = trial.first_turn
    was_challengers = trial.challengers_turn
    if was_challengers:
        trial = trial.replace(challenger_total=trial.challenger_total + turn.own)
    else:
        trial = trial.replace(incumbent_total=trial.incumbent_total + turn.own)
    if first is None:
        return trial.replace(first_turn=turn, turn=Turn(), settled=False)
    log_ratio = _log_ratio(turn.own, first.own)
    if _is_full(turn.control) and _is_full(first.control):
        log_ratio -= _log_ratio(turn.control, first.control)
    return _end_pair(trial, log_ratio if was_challengers else -log_ratio, now)


def _end_pair(trial: Trial, log_ratio: float, now: float) -> Trial:
    return trial.replace(
        log_ratios=(*trial.log_ratios, round(log_ratio, 4)), turn=Turn(), first_turn=None, paired_at=now
    )


def _log_ratio(one: Tally, other: Tally) -> float:
    return math.log((one.speedup or 1) / (other.speedup or 1))


def _judge(trial: Trial) -> Verdict | None:
    """The test on the pairs so far. None if it is not due, or more pairs may yet tell."""
    pairs = len(trial.log_ratios)
    last = NAMED_PAIRS if trial.is_named else max(T_BY_PAIRS)
    if pairs not in T_BY_PAIRS and pairs < last:
        return None
    mean = fmean(trial.log_ratios)
    error = T_BY_PAIRS[min(pairs, last)] * stdev(trial.log_ratios) / math.sqrt(pairs)
    numbers = f"{_numbers(trial)}, within {math.exp(mean - error):.2f}x to {math.exp(min(10, mean + error)):.2f}x"
    if mean - error > 0 and mean >= math.log(MIN_GAIN) and not _may_be_the_replica(trial):
        return Verdict(Result.FASTER, f"is faster: {numbers}", math.exp(mean))
    if mean + error < 0 and mean <= -math.log(MIN_GAIN):
        return Verdict(Result.SLOWER, f"is slower: {numbers}", math.exp(mean))
    if mean + error < math.log(MIN_GAIN) or pairs >= last:
        return Verdict(Result.EQUAL, f"is not clearly faster: {numbers}", math.exp(mean))
    return None


def _may_be_the_replica(trial: Trial) -> bool:
    """Without turns, a lead may be the replica's own. Versions cost the same, so a real one shows in acceptance too."""
    ours = trial.challenger_total
    theirs = trial.incumbent_total
    if trial.takes_turns or trial.is_named:
        return False
    # In fallback the control has only a probe's few trials, and the error is then wide.
    error = math.hypot(*(uncertainty(0.5, max(1, tally.trials)) for tally in (ours, theirs)))
    return ours.hits / max(1, ours.trials) - theirs.hits / max(1, theirs.trials) <= error


def _out_of_time(trial: Trial, now: float) -> Verdict | None:
    serving = trial.settled or trial.takes_turns or bool(trial.challenger_total.decode_s)
    is_over = now - max(trial.began_at, trial.paired_at) > PAIR_LIMIT_S
    if trial.is_named and serving:
        is_over = now - trial.began_at > NAMED_LIMIT_S or now - trial.decoded_at > IDLE_S
    if not is_over:
        return None
    so_far = f": {_numbers(trial)}" if trial.log_ratios else ""
    return Verdict(Result.UNTRIED, f"had too little traffic for a verdict{so_far}")


def _numbers(trial: Trial) -> str:
    rates = (trial.incumbent_total.acceptance, trial.challenger_total.acceptance)
    before, after = ("unknown" if rate is None else f"{rate:.2f}" for rate in rates)
    gain = math.exp(fmean(trial.log_ratios))
    return f"acceptance {before} -> {after}, and {gain:.2f}x the speed over {len(trial.log_ratios)} pairs of turns"


def without_other_drafts(observed: Observation, trial: Trial | None, learned: str) -> Observation:
    """Drops the speculation counts that are not all the serving draft's, whose learned version has this name.

    If no pod has that version, as when the store is down, the counts of what they have instead are kept.
    """

    def has_version(pod: Pod) -> bool:
        return pod.reading.draft is None or pod.reading.draft.learned == learned

    any_has_it = any(map(has_version, observed.drafting))

    def counts(pod: Pod) -> bool:
        if trial and pod.name == trial.pod:
            return trial.settled and not trial.challengers_turn
        return has_version(pod) or not any_has_it

    pods = (
        pod if counts(pod) else replace(pod, reading=replace(pod.reading, work=None, levels=None))
        for pod in observed.pods
    )
    return replace(observed, pods=tuple(pods))


def trial_replicas(observed: Observation, trial: Trial | None) -> int | None:
    """The gateway knows a pod by its owners, so the trial's Deployment stays until its pod has drained."""
    if trial and not trial.takes_turns and not observed.trial_name_taken:
        return 1
    remains = observed.requested_of(TRIAL_DEPLOYMENT) or observed.trial_pods or observed.trial_pods_stop
    return 0 if remains else None


def trial_policies(spec: Spec, state: PolicyState, policy: Policy) -> dict[str, Policy]:
    """The trial's pod drafts in all its turns, even while the others are in fallback, unless an alert forbids it."""
    trial = state.trial
    if trial is None or state.depth.k > 0:
        return {}
    return {trial.pod: replace(policy, k=state.depth.replace(k=spec.speculation.k).in_force)}

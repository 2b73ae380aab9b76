"""The loop that learns a better draft: collect samples, train, check on held-out replies, try, and promote.

The operator never touches the store. It counts what the engines report that they have captured, and gives the trainer
Job one `Task` at a time.
"""

from specfleet_api.learning import VERSION_LIMIT, RoundReport
from specfleet_api.resource import Control, Learning, Spec, SpeculationMode
from specfleet_api.status import DraftVersion, VersionOutcome
from specfleet_operator.kube.manifests import digest
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy import recheck, store_sync
from specfleet_operator.policy.draft_swap import target_key
from specfleet_operator.policy.learning_state import RECENT_TRIALS, LearningState, Purpose, Tally, Task, Trial
from specfleet_operator.policy.state import Change, FallbackCause, PolicyState
from specfleet_operator.policy.trial import Result, Verdict, advance, has_traffic
from specfleet_operator.runtimes.base import Capability
from specfleet_operator.runtimes.registry import RUNTIMES

GOOD_GAIN = 1.05
"""A round that gains less speed than this doubles the tokens and the rest that the next one waits for."""
REST_S = 300
"""After such rounds, the next waits REST_S * 2 ^ (backoff - 1)."""
FALL = 0.1
"""Acceptance has fallen once it is this far under its usual rate. It has recovered within half of that."""
FALLEN_SHARE = 0.25
"""A round then needs only this share of its tokens."""
RETRY_TRIAL_S = 1800
"""The pause after a trial that lacked traffic or a node."""

_Step = tuple[LearningState, Change | None]


def follow(
    spec: Spec, observed: Observation, state: PolicyState, now: float
) -> tuple[PolicyState, list[Change | None]]:
    """One pass of the loop. Call it once `state.swap` has followed the spec."""
    settings = spec.learning
    learning, restarted = _follow_spec(spec, state)
    trial = state.trial
    if trial and not trial.is_named and not _still_wanted(spec, observed, state, learning, trial):
        trial = None
    if settings is None or observed.store_problem:
        learning = learning.replace(serving=0, task=None, synced="")  # a claim that comes back may be another
        return state.replace(learning=learning, trial=trial), [restarted]

    learning = store_sync.notice_reloaded(_collect(learning, observed, state), observed)
    learning, reported = _take_report(settings, learning, observed, now)
    judged = None
    if trial and not trial.is_named:
        trial, verdict = advance(trial, observed, now)
        if verdict:
            learning, judged = _conclude(learning, trial, verdict, now)
            trial = None
    learning, pinned = _serve(settings, learning, announce=not (reported or judged))
    learning = store_sync.start_if_due(settings, learning, now)
    state, started = _start_next(spec, settings, observed, state.replace(learning=learning, trial=trial), now)
    return state, [restarted, reported, judged, pinned, started]


def round_tokens(settings: Learning, learning: LearningState) -> int:
    """The new tokens at which the next round starts."""
    return int(settings.round_tokens * 2**learning.backoff * (FALLEN_SHARE if learning.fallen else 1))


def _follow_spec(spec: Spec, state: PolicyState) -> _Step:
    """Starts afresh for another target, base draft, store or `discard`."""
    old = state.learning
    settings = spec.learning
    base = state.swap.serving or spec.draft
    if settings is None or base is None:
        gone = Change("RevertDraft", f"version {old.serving} -> 0: the spec no longer has draft.learning")
        return LearningState(), gone if old.serving else None
    lineage = digest([base.model, base.revision, settings.discard])
    basis = digest([target_key(spec), lineage, settings.store.to_manifest()])
    learning = old
    change = None
    if basis != old.basis:
        history = (DraftVersion(version=0, outcome=VersionOutcome.BASE),)
        learning = LearningState(basis=basis, lineage=lineage, history=history)
        cause = "the target, the base draft, the store or discard has changed"
        change = Change("RevertDraft", f"version {old.serving} -> 0: {cause}") if old.serving else None
    if learning.settings != digest(settings.to_manifest()):
        learning = learning.replace(settings=digest(settings.to_manifest()), backoff=0, sync_failures=0, untried_at=0)
        learning = learning.replace(synced="") if learning.sync_failure else learning
    if learning.task and learning.task.version and not _may_learn(spec, settings):
        learning = learning.replace(task=None)
    return learning.replace(base=base.choice), change


def _may_learn(spec: Spec, settings: Learning) -> bool:
    drafts = spec.speculation.mode is not SpeculationMode.DISABLED
    return drafts and spec.control is Control.ACTIVE and settings.pinned_version is None


def _can_try(spec: Spec, state: PolicyState) -> bool:
    """A trial needs replicas, a base draft that is not about to change, and no alert that forbids drafting."""
    return state.scale.replicas != 0 and spec.swappable == state.swap.serving and state.depth.ceiling != 0


def _still_wanted(spec: Spec, observed: Observation, state: PolicyState, learning: LearningState, trial: Trial) -> bool:
    if not (spec.learning and learning.base) or observed.store_problem:
        return False
    same_drafts = learning.basis == state.learning.basis and trial.incumbent == learning.version_of(learning.base)
    same_runtime = trial.takes_turns == _takes_turns(spec)
    return same_drafts and same_runtime and _may_learn(spec, spec.learning) and _can_try(spec, state)


def _takes_turns(spec: Spec) -> bool:
    return Capability.SWAP_DRAFT in RUNTIMES[spec.runtime].capabilities


def _collect(learning: LearningState, observed: Observation, state: PolicyState) -> LearningState:
    """Counts the captured tokens, and follows how the serving version does."""
    pods = [pod for pod in observed.ready if pod.current]
    captured = sum(pod.reading.traffic.captured_tokens for pod in pods if pod.reading.traffic)
    name = learning.name_of(learning.serving)
    on_trial = state.trial.pod if state.trial else None
    serving = (pod for pod in pods if pod.name != on_trial and pod.reading.draft and pod.reading.draft.learned == name)
    recent = sum((Tally.of(pod.reading) for pod in serving), Tally())
    room = max(0, RECENT_TRIALS - recent.trials)
    recent += learning.recent.scaled(min(1, room / max(1, learning.recent.trials)))
    learning = learning.replace(tokens=learning.tokens + captured, recent=recent)

    rate = learning.recent_acceptance
    usual = rate if learning.usual_acceptance is None else learning.usual_acceptance
    fell_back = state.depth.k == 0 and state.depth.rest is FallbackCause.ACCEPTANCE and bool(state.depth.switched_at)
    margin = FALL / 2 if learning.fallen else FALL
    fallen = fell_back or (rate is not None and usual is not None and rate < usual - margin)
    if fallen and not learning.fallen:
        learning = recheck.note_fall(learning) if learning.promoted else learning
        if not learning.failure:  # new traffic is a new chance of a large gain
            learning = learning.replace(backoff=0)
    learning = learning.replace(usual_acceptance=usual, fallen=fallen)
    shown = learning.figures(learning.serving)
    if rate is not None or not (shown and shown.speedup):
        learning = learning.with_figures(learning.serving, recent)
    return learning


def _take_report(settings: Learning, learning: LearningState, observed: Observation, now: float) -> _Step:
    """Ends the task if its Job has ended."""
    task = learning.task
    job = observed.trainer
    if task is None or job is None or job.task != task.id or not (job.report or job.failure):
        return learning, None
    if task.version is None:
        return store_sync.finish(settings, learning, job, observed, now=now)
    learning = learning.replace(task=None, trained_at=now)
    if not isinstance(job.report, RoundReport):
        failure = job.failure or "it gave no report"
        learning = learning.backed_off().replace(failure=failure)
        return learning, Change("TrainFailed", f"version {task.version} was not trained: {failure}")
    return _check_held_out(learning, task, task.version, job.report)


def _check_held_out(learning: LearningState, task: Task, version: int, report: RoundReport) -> _Step:
    learning = learning.replace(
        tokens=max(0, learning.tokens - task.tokens),
        stored=(*learning.stored, version),
        failure="",
        usual_acceptance=None if learning.fallen else learning.usual_acceptance,
    )
    parent = learning.figures(task.parent)
    if parent and parent.held_out_acceptance is None:
        learning = learning.with_entry(task.parent, held_out_acceptance=round(report.acceptance_before, 3))
    outcome = VersionOutcome.TRAINED if report.wins else VersionOutcome.REJECTED
    learning = learning.with_entry(version, outcome=outcome, held_out_acceptance=round(report.acceptance_after, 3))
    if report.wins:
        return learning.replace(best=version, awaits_trial=True, untried_at=0), None
    numbers = (
        f"acceptance {report.acceptance_before:.3f} -> {report.acceptance_after:.3f} on {report.held_out_tokens}"
        f" held-out tokens, where {report.margin:.3f} is noise"
    )
    # An earlier version that a trial could not tell from the serving one gets another chance, on today's traffic.
    learning = learning.backed_off().replace(awaits_trial=learning.best != learning.promoted)
    return learning, Change("RejectDraft", f"version {version} is no better than version {task.parent}: {numbers}")


def _conclude(learning: LearningState, trial: Trial, verdict: Verdict, now: float) -> _Step:
    """Acts on the verdict of a candidate's trial, or of a parent's."""
    version = trial.version
    old = learning.promoted
    learning = learning.with_figures(version, trial.challenger_total).with_figures(old, trial.incumbent_total)
    reason = f"beside version {old}, version {version} {verdict.reason}"
    wins = verdict.result is Result.FASTER
    if trial.purpose is Purpose.PARENT:
        learning = recheck.note_trial(learning, version, tried=verdict.result is not Result.UNTRIED, now=now)
        if verdict.result is not Result.UNTRIED:
            learning = learning.with_gain(old, over=version, ratio=1 / verdict.gain)
        if not wins:
            return learning, Change("KeepDraft", reason)
        return learning.reverted_to(version).replace(backoff=0, rechecks=0), Change("RevertDraft", reason)
    if verdict.result is Result.UNTRIED:
        return learning.replace(untried_at=now), Change("KeepDraft", reason)
    learning = learning.with_entry(version, outcome=VersionOutcome.PROMOTED if wins else VersionOutcome.REJECTED)
    learning = learning.with_gain(version, over=old, ratio=verdict.gain).replace(awaits_trial=False)
    if wins:
        learning = learning.replace(backoff=0) if verdict.gain >= GOOD_GAIN else learning.backed_off()
        rivals = tuple(each for each in learning.rivals if each != old)
        promoted = learning.replace(promoted=version, previous=old, rivals=rivals, rechecks=0, checked_at=now)
        return promoted, Change("PromoteDraft", reason)
    # Under a heavy load no draft is much faster than another, so what such a version has learnt is kept.
    best = version if verdict.result is Result.EQUAL else old
    return learning.backed_off().replace(best=best), Change("RejectDraft", reason)


def _serve(settings: Learning, learning: LearningState, *, announce: bool) -> _Step:
    """Makes the pinned version serve if the store has it, and otherwise the promoted one."""
    pin = settings.pinned_version
    version = pin if pin is not None and pin in (0, *learning.stored) else learning.promoted
    if version == learning.serving:
        return learning, None
    cause = f"pinnedVersion is {pin}" if version == pin else "it is the promoted one"
    change = Change("SwapDraft", f"version {learning.serving} -> {version}: {cause}")
    learning = learning.replace(serving=version, recent=Tally(), usual_acceptance=None, fallen=False)
    return learning, change if announce or version == pin else None


def _start_next(
    spec: Spec, settings: Learning, observed: Observation, state: PolicyState, now: float
) -> tuple[PolicyState, Change | None]:
    """Starts what is due: a candidate's trial, an earlier version's, or a round. No round starts during a trial."""
    learning = state.learning
    if state.trial or not learning.adopted or settings.pinned_version is not None:
        return state, None
    if spec.speculation.mode is SpeculationMode.DISABLED or observed.has_trained_head:
        return state, None
    can_try = _may_learn(spec, settings) and _can_try(spec, state) and has_traffic(observed, state.evidence, now)
    can_try = can_try and all(pod.current and not pod.lacks_version for pod in observed.pods)
    is_training = learning.task and learning.task.version
    if learning.awaits_trial and not is_training and now - learning.untried_at >= RETRY_TRIAL_S:
        return _start_trial(spec, state, Purpose.CANDIDATE, learning.best, now) if can_try else (state, None)
    rival = recheck.due_rival(learning, now)
    if can_try and rival is not None:  # even during a round, which may take hours, or never get a node
        return _start_trial(spec, state, Purpose.PARENT, rival, now)
    if _round_is_due(settings, learning, now) and observed.ready:  # only a pod can tell whether the draft is a head
        learning, change = _start_round(spec, learning, now)
        return state.replace(learning=learning), change
    return state, None


def _round_is_due(settings: Learning, learning: LearningState, now: float) -> bool:
    rest_s = REST_S * 2 ** (learning.backoff - 1) if learning.backoff else 0
    enough = learning.tokens >= round_tokens(settings, learning)
    return enough and now - learning.trained_at >= rest_s and learning.task is None


def _start_round(spec: Spec, learning: LearningState, now: float) -> _Step:
    if learning.failure and learning.synced_at < learning.trained_at:
        return learning.replace(synced=""), None  # the store may have lost the version that the last round was to tune
    version = min(VERSION_LIMIT, max(learning.stored, default=0) + 1)
    why = ", sooner since acceptance has fallen" if learning.fallen else ""
    change = Change(
        "TrainDraft", f"version {version} from version {learning.best}, on {learning.tokens:.0f} new tokens{why}"
    )
    if spec.control is Control.ADVISORY:
        advice = Change("Advise", f"{change.action}, {change.reason}")
        return learning.replace(advised=True), None if learning.advised else advice
    task = Task(started_at=now, version=version, parent=learning.best, tokens=learning.tokens)
    return learning.replace(task=task, advised=False), change


def _start_trial(
    spec: Spec, state: PolicyState, purpose: Purpose, version: int, now: float
) -> tuple[PolicyState, Change]:
    learning = state.learning
    assert learning.base
    trial = Trial(
        purpose=purpose,
        challenger=learning.version_of(learning.base, version),
        incumbent=learning.version_of(learning.base),
        version=version,
        takes_turns=_takes_turns(spec),
        began_at=now,
        decoded_at=now,
    )
    figures = learning.figures(version)
    why = f"version {learning.serving} may now do worse"
    if purpose is Purpose.CANDIDATE:
        why = f"it has won on held-out replies, with acceptance {figures and figures.held_out_acceptance}"
    return state.replace(trial=trial), Change("TryDraft", f"version {version} beside version {learning.serving}: {why}")

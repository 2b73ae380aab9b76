"""Keeps the store in step with the status, by short runs of `specfleet sync-store` as the trainer Job.

The first run finds the versions that an earlier resource left. Later ones name the promoted version, and delete what is
no longer needed. They also enforce retention while no engine runs.
"""

from specfleet_api.learning import StoreReport
from specfleet_api.resource import Learning
from specfleet_api.status import VersionOutcome
from specfleet_api.util.duration import seconds
from specfleet_operator.kube.manifests import digest
from specfleet_operator.observe.snapshot import Observation, TrainerJob
from specfleet_operator.policy.learning_state import MAX_BACKOFF, LearningState, Task
from specfleet_operator.policy.state import Change

RETRY_S = 15
"""A sync that has failed is tried again after RETRY_S * 2 ^ failures."""
SHORTEST_PERIOD_S = 600
LONGEST_PERIOD_S = 6 * 3600
"""With nothing new to tell, a sync runs four times in a retention time, within these bounds."""


def kept_versions(settings: Learning, learning: LearningState) -> list[int]:
    """The versions that may be needed again, whatever their age."""
    needed = {learning.promoted, learning.previous, learning.best, settings.pinned_version}
    return sorted(filter(None, needed))


def start_if_due(settings: Learning, learning: LearningState, now: float) -> LearningState:
    """A sync waits for a round to end, and replaces one that would tell the store something stale."""
    content = _content(settings, learning)
    task = learning.task
    if task:
        is_due = task.version is None and task.content != content
    elif learning.sync_failures:
        is_due = now - learning.synced_at >= RETRY_S * 2**learning.sync_failures
    else:
        period_s = min(LONGEST_PERIOD_S, max(SHORTEST_PERIOD_S, seconds(settings.retention) / 4))
        is_due = content != learning.synced or now - learning.synced_at >= period_s
    return learning.replace(task=Task(started_at=now, content=content)) if is_due else learning


def finish(
    settings: Learning, learning: LearningState, job: TrainerJob, observed: Observation, *, now: float
) -> tuple[LearningState, Change | None]:
    """Takes in what the sync in `learning.task` has found."""
    assert learning.task
    content = learning.task.content
    learning = learning.replace(task=None)
    report = job.report
    if not isinstance(report, StoreReport):
        failures = min(MAX_BACKOFF, learning.sync_failures + 1)
        failure = job.failure or "it gave no report"
        return learning.replace(synced_at=now, sync_failures=failures, sync_failure=failure, reloaded=0), None
    learning = learning.replace(stored=report.versions, synced=content, synced_at=now, sync_failures=0, sync_failure="")
    learning, change = _forget_lost(learning) if learning.adopted else _adopt(learning, report, now)
    if change or not any(pod.current and pod.lacks_version for pod in observed.drafting):
        return learning, change
    return _reload(settings, learning)


def notice_reloaded(learning: LearningState, observed: Observation) -> LearningState:
    """Forgets a reload once the pods have their version."""
    drafts = [pod.reading.draft for pod in observed.drafting]
    name = learning.name_of(learning.reloaded)
    return (
        learning.replace(reloaded=0) if drafts and all(each and each.learned == name for each in drafts) else learning
    )


def _reload(settings: Learning, learning: LearningState) -> tuple[LearningState, Change | None]:
    """Replaces pods that lack their version, now that the store works. If that did not help, gives it up."""
    version = learning.serving
    if version != learning.reloaded:
        change = Change("RollOut", f"pods could not read version {version}, and the store works again")
        return learning.replace(reloads=learning.reloads + 1, reloaded=version), change
    if version == settings.pinned_version:
        return learning, None
    learning = learning.reverted_to(learning.previous or 0)
    return learning, Change("RevertDraft", f"version {version} -> {learning.promoted}: new pods cannot read it either")


def _content(settings: Learning, learning: LearningState) -> str:
    return digest([learning.promoted, settings.pinned_version, settings.retention, settings.max_size])


def _adopt(learning: LearningState, report: StoreReport, now: float) -> tuple[LearningState, Change | None]:
    learning = learning.replace(adopted=True, tokens=max(learning.tokens, report.new_tokens))
    version = report.promoted
    if version not in report.versions:
        return learning, None
    learning = learning.replace(promoted=version, best=version, previous=0, checked_at=now)
    change = Change("PromoteDraft", f"version {version} is named in the store as the promoted one")
    return learning.with_entry(version, outcome=VersionOutcome.PROMOTED), change


def _forget_lost(learning: LearningState) -> tuple[LearningState, Change | None]:
    """Lets go of the versions that somebody has deleted from the store."""
    present = (0, *learning.stored)
    lost = learning.promoted
    change = None
    if learning.previous not in present:
        learning = learning.replace(previous=None)
    if lost not in present:
        learning = learning.replace(promoted=learning.previous or 0, previous=None)
        change = Change("RevertDraft", f"version {lost} -> {learning.promoted}: the store has lost it")
    if learning.best not in present:
        learning = learning.replace(best=learning.promoted, awaits_trial=False)
    return learning, change

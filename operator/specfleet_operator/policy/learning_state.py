"""The stored state of trials and of learning. The rules in `state.py` for stored keys and defaults hold here too."""

from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field

from specfleet_api.learning import VERSION_LIMIT
from specfleet_api.settings import DraftChoice
from specfleet_api.status import DraftVersion, VersionOutcome
from specfleet_operator.kube.manifests import digest
from specfleet_operator.policy.state_fields import Amount, Digest, StateModel, Time
from specfleet_operator.runtimes.reading import Reading
from specfleet_store.drafts import learned_name

MAX_BACKOFF = 8
"""Bounds the doubling of every delay and threshold of learning."""
RECENT_TRIALS = 4000
"""The memory of `LearningState.recent`. It is judged once it is half full."""
_LEAST_TRIALS = 64
_KEPT_HISTORY = 10

Version = Annotated[int, Field(ge=0, le=VERSION_LIMIT)]
_Backoff = Annotated[int, Field(ge=0, le=MAX_BACKOFF)]
_LogRatio = Annotated[float, Field(ge=-100, le=100)]


class Tally(StateModel):
    """`SpeculationCounts` and finished replies, summed over some time."""

    replies: Amount = 0
    trials: Amount = 0
    hits: Amount = 0
    decode_s: Amount = 0
    plain_s: Amount = 0

    @classmethod
    def of(cls, reading: Reading) -> Self:
        if not (reading.work and reading.traffic):
            return cls()
        return cls.model_construct(replies=reading.traffic.finished, **vars(reading.work))

    def __add__(self, other: Self) -> Self:
        return self.replace(**{name: round(value + getattr(other, name), 4) for name, value in self})

    def scaled(self, weight: float) -> Self:
        return self.replace(**{name: weight * value for name, value in self})

    @property
    def acceptance(self) -> float | None:
        return min(1, self.hits / self.trials) if self.trials >= _LEAST_TRIALS else None

    @property
    def speedup(self) -> float | None:
        return self.plain_s / self.decode_s if self.decode_s and self.plain_s else None


class Purpose(StrEnum):
    """Where a trial's challenger comes from."""

    CANDIDATE = "candidate"
    """A round of training."""
    PARENT = "parent"
    """It is an ancestor of the promoted version: the one before, or the base draft."""
    NAMED = "named"
    """The spec."""


class Turn(StateModel):
    """What the trial's replica did with one draft, and what the other replicas did meanwhile."""

    own: Tally = Tally()
    control: Tally = Tally()


class Trial(StateModel):
    """A comparison, on live traffic, of a challenger with the draft that serves. See `trial.py`."""

    purpose: Purpose
    challenger: DraftChoice
    incumbent: DraftChoice
    version: Version = 0
    """The challenger's, unless the spec names it."""
    takes_turns: bool = True
    """Whether one replica alternates between the drafts. If not, an extra replica runs the challenger."""
    pod: str = ""
    restarts: int = 0
    """That pod's restart count when it was last seen."""
    crashes: Annotated[int, Field(ge=0, le=100)] = 0
    settled: bool = False
    """Whether the pod had this turn's draft at the last scrape, so that the next one's counts are all that draft's."""
    turn: Turn = Turn()
    first_turn: Turn | None = None
    """The finished half of a pair."""
    log_ratios: Annotated[tuple[_LogRatio, ...], Field(max_length=64)] = ()
    """For each pair, ln(the challenger's speed / the incumbent's)."""
    challenger_total: Tally = Tally()
    incumbent_total: Tally = Tally()
    began_at: Time = 0
    """When the challenger first served, and until then when the trial was set up."""
    paired_at: Time = 0
    """When the last pair ended."""
    decoded_at: Time = 0
    """When the pod last decoded, or was chosen."""

    @property
    def is_named(self) -> bool:
        """Whether the spec names the challenger, which then takes over whatever the verdict is."""
        return self.purpose is Purpose.NAMED

    @property
    def challengers_turn(self) -> bool:
        """The order is ABBA, so that a steady drift in the traffic favours neither draft."""
        first_half = self.first_turn is None
        return not self.takes_turns or first_half == (len(self.log_ratios) % 2 == 0)

    @property
    def draft_in_turn(self) -> DraftChoice:
        return self.challenger if self.challengers_turn else self.incumbent


class Task(StateModel):
    """What the trainer Job is to do: train `version` from `parent`, or without a version, sync the store."""

    started_at: Time
    version: Version | None = None
    parent: Version = 0
    tokens: Amount = 0
    """The new tokens that there were when it started."""
    content: Digest = ""
    """A digest of what a sync tells the store."""

    @property
    def id(self) -> str:
        return digest(self.to_manifest())


class LearningState(StateModel):
    """The versions of one base draft, and the progress toward the next."""

    basis: Digest = ""
    """A digest of the target, the lineage and the store. When they change, all else starts afresh."""
    lineage: Digest = ""
    base: DraftChoice | None = None
    adopted: bool = False
    """Whether the store has been asked what it holds. Nothing is written to its index before."""
    stored: Annotated[tuple[Version, ...], Field(max_length=64)] = ()
    """The versions in the store."""
    serving: Version = 0
    """The pinned version, or else the promoted one."""
    promoted: Version = 0
    previous: Version | None = None
    """The version that was promoted before, for as long as going back to it may pay."""
    best: Version = 0
    """The best on held-out replies, of those that have not proved slower. The next round tunes it."""
    awaits_trial: bool = False
    """Whether `best` is due for a trial."""
    untried_at: Time = 0
    """When a trial last ended for lack of traffic or of a node."""
    tokens: Amount = 0
    """The reply tokens captured since the last round."""
    backoff: _Backoff = 0
    """Rounds in a row that gained little."""
    trained_at: Time = 0
    """When the last round ended."""
    settings: Digest = ""
    """A digest of `draft.learning`. A change may be the cure for a failure, and so ends every backoff."""
    task: Task | None = None
    failure: Annotated[str, Field(max_length=2000)] = ""
    """Why the last round failed, if it did."""
    synced: Digest = ""
    """The `content` of the last sync."""
    synced_at: Time = 0
    sync_failures: _Backoff = 0
    sync_failure: Annotated[str, Field(max_length=2000)] = ""
    reloads: Annotated[int, Field(ge=0)] = 0
    """How often pods have been replaced because they had started without their version."""
    reloaded: Version = 0
    """The version for which they were last replaced, until they have it."""
    recent: Tally = Tally()
    """The serving version's last few thousand trials."""
    usual_acceptance: Amount | None = None
    """Its acceptance rate soon after it was promoted, or after the round that followed its last fall."""
    fallen: bool = False
    """Whether acceptance is well under that, or has caused a fallback."""
    rivals: Annotated[tuple[Version, ...], Field(max_length=2)] = ()
    """The earlier versions that have not been tried again since acceptance fell."""
    rechecks: _Backoff = 0
    """How often the wait for such a trial has doubled. See `recheck.py`."""
    checked_at: Time = 0
    """When the two were last compared."""
    history: tuple[DraftVersion, ...] = ()
    advised: bool = False
    """Under Advisory control, whether the round that is due has been advised."""

    @property
    def recent_acceptance(self) -> float | None:
        return self.recent.acceptance if self.recent.trials >= RECENT_TRIALS / 2 else None

    def name_of(self, version: int) -> str:
        return learned_name(self.lineage, version)

    def version_of(self, draft: DraftChoice, version: int | None = None) -> DraftChoice:
        """`draft` in this version, by default the serving one. Any model but the base has no versions."""
        if self.base is None or (draft.model, draft.revision) != (self.base.model, self.base.revision):
            return draft
        learned = self.name_of(self.serving if version is None else version)
        return DraftChoice(draft.model, draft.revision, draft.quantization, learned)

    def figures(self, version: int | None) -> DraftVersion | None:
        return next((each for each in self.history if each.version == version), None)

    def backed_off(self) -> Self:
        return self.replace(backoff=min(MAX_BACKOFF, self.backoff + 1))

    def reverted_to(self, version: int) -> Self:
        """Gives up the promoted version for an earlier one. A candidate still gets its trial."""
        learning = self.with_entry(self.promoted, outcome=VersionOutcome.REVERTED)
        best = self.best if self.awaits_trial else version
        return learning.replace(promoted=version, previous=0 if version else None, best=best)

    def with_figures(self, version: int, tally: Tally) -> Self:
        """Records what a version has done on live traffic, if that is enough to show."""
        if tally.acceptance is None or tally.speedup is None:
            return self
        return self.with_entry(version, acceptance_rate=round(tally.acceptance, 2), speedup=round(tally.speedup, 2))

    def with_gain(self, version: int, *, over: int, ratio: float) -> Self:
        """Records that a trial found `version` so many times as fast as `over`, which counts as the base if untried."""
        other = self.figures(over)
        gain = ratio * ((other and other.gain) or 1)
        return self.with_entry(version, gain=round(min(max(gain, 0.01), 100), 3)) if version else self

    def with_entry(self, version: int, **fields: object) -> Self:
        """Updates a version's entry in the history. The oldest entries go, but none that is still compared."""
        entries = {each.version: each for each in self.history}
        entry = entries.get(version) or DraftVersion(version=version, outcome=VersionOutcome.TRAINED)
        entries[version] = entry.model_copy(update=fields)
        spare = sorted(entries.keys() - {version, self.serving, self.promoted, self.previous})
        for dropped in spare[: max(0, len(entries) - _KEPT_HISTORY)]:
            del entries[dropped]
        return self.replace(history=tuple(entries[number] for number in sorted(entries)))

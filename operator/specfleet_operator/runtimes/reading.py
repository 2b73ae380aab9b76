"""What a scrape of a pod yields, in terms that name no runtime's metrics."""

from dataclasses import dataclass, field, replace

from specfleet_api.adapters import AdapterChoice, AdapterState
from specfleet_api.policy import Policy
from specfleet_api.settings import DraftChoice

Histogram = dict[float, float]
"""For each bucket's upper bound in seconds, rising, the count in that bucket alone."""


@dataclass(frozen=True)
class ReplicaLoad:
    """The share of the KV pool in use, and the requests that run and wait."""

    kv_usage: float
    running: int
    waiting: int


@dataclass(frozen=True)
class SpeculationCounts:
    """The counters from which acceptance and speed-up follow, or their growth since the last scrape."""

    trials: float = 0
    """Draft positions that verification reached."""
    hits: float = 0
    """Trials in which the draft's first choice was right."""
    decode_s: float = 0
    """Time spent in steps that only decode."""
    plain_s: float = 0
    """The time that plain decoding would have taken for the same tokens."""


@dataclass(frozen=True)
class SavingsCounts:
    """The counters of what speculation has saved and spent, or their growth in the `seconds` since the last scrape."""

    busy_s: float = 0
    draft_saved_s: float = 0
    draft_spent_s: float = 0
    lookup_saved_s: float = 0
    lookup_spent_s: float = 0
    seconds: float = 0

    @property
    def draft_s(self) -> float:
        return self.draft_saved_s - self.draft_spent_s

    @property
    def lookup_s(self) -> float:
        return self.lookup_saved_s - self.lookup_spent_s


@dataclass(frozen=True)
class Traffic:
    """The counters of requests, or their growth in the `seconds` since the last scrape."""

    seconds: float = 0
    arrived: float = 0
    finished: float = 0
    tokens: float = 0
    preemptions: float = 0
    first_token: Histogram = field(default_factory=dict)
    per_token: Histogram = field(default_factory=dict)
    captured_tokens: float = 0
    failed: float | None = None
    """Requests that ended in an error of the server's. They are not among the `finished`. Older pods count none."""
    prompt_tokens: float = 0
    cached_tokens: float = 0
    """The prompt tokens that were found in the prefix cache."""
    first_token_s: float = 0
    """The sum of the times in `first_token`."""
    between_tokens_s: float = 0
    """The time that requests have waited for their later tokens, summed over the requests."""


@dataclass(frozen=True)
class DraftAttempt:
    """A draft that is loading or, if there is an error, has failed to load."""

    draft: DraftChoice
    error: str = ""


@dataclass(frozen=True)
class AdapterReport:
    """One series of `specfleet_adapter_info`."""

    choice: AdapterChoice
    state: AdapterState
    error: str = ""


@dataclass(frozen=True)
class CaptureState:
    """The labels of `specfleet_capture_info`."""

    state: str
    reason: str = ""


@dataclass(frozen=True)
class Reading:
    """One scrape of one engine. None is unknown, and never stands for zero."""

    load: ReplicaLoad | None = None
    work: SpeculationCounts | None = None
    level_cost: float | None = None
    """What one more level of draft adds to a step, as a share of a plain step."""
    policy: Policy | None = None
    problem: str | None = None
    """Why some of the reading is unknown."""
    levels: tuple[float, ...] | None = None
    """Trials at each level of the draft, from the first. Like `work`, they are totals or growth."""
    traffic: Traffic | None = None
    draft: DraftChoice | None = None
    """The draft that it serves with, if it reports one. The bundled engine does so only if it can swap drafts."""
    attempt: DraftAttempt | None = None
    pool: tuple[str, ...] | None = None
    """The addresses of the draft workers that it has been given."""
    capture: CaptureState | None = None
    fixed_because: str | None = None
    """Why it takes no policy and serves at the K that it started with, if that is so."""
    takes_objective: bool = False
    """Whether its policy has a time per output token. vLLM and the engine of release 0.2.0 ignore that field."""
    adapters: tuple[AdapterReport, ...] = ()
    savings: SavingsCounts | None = None
    draft_kv_share: float | None = None
    """The share of the room for KV that its draft takes."""
    bits_per_byte: float | None = None
    """The target's score. It has none while it loads, if it cannot be scored, or if the pod is of an older release."""
    withheld: bool = False
    """Whether it does not serve because that score is above its limit. A policy that admits the score ends this."""
    knows_tenants: bool = False
    """Whether it keeps an endpoint's tenants apart. A pod of an older release does not."""

    @property
    def serving_adapters(self) -> dict[str, AdapterChoice]:
        return {each.choice.name: each.choice for each in self.adapters if each.state is AdapterState.LOADED}

    @property
    def listed_adapters(self) -> set[AdapterChoice]:
        """The adapters that it was last told of, whether or not they have loaded."""
        unloaded = {each.choice.name: each.choice for each in self.adapters if each.state is not AdapterState.LOADED}
        return set((self.serving_adapters | unloaded).values())

    def has_policy(self, wanted: Policy) -> bool:
        """Whether it reports all of `wanted` that it can take. The limit matters only to a pod that it would admit."""
        if self.withheld and wanted.admits(self.bits_per_byte):
            return False
        wanted = replace(wanted, max_bits_per_byte=0)
        return self.policy == (wanted if self.takes_objective else replace(wanted, time_per_output_token_s=0))


@dataclass(frozen=True)
class SplitCount:
    """One series of `specfleet_gateway_split_requests_total`."""

    pod: str
    outcome: str
    requests: float


@dataclass(frozen=True)
class GatewayReading:
    """One scrape of one gateway: the requests that wait for a replica, that are open, and that have ended."""

    held: float = 0
    open: float | None = None
    ended: float | None = None
    split: tuple[SplitCount, ...] = ()

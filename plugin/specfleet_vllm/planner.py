"""Plans each step's draft, and learns from its outcome. It knows nothing of vLLM."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from specfleet_store.baseline import Baseline
from specfleet_store.savings import BySource, SavingsMeter
from specfleet_vllm.acceptance import Acceptance, Estimate
from specfleet_vllm.channel import Stats
from specfleet_vllm.cost_model import CostModel, Vector, Work
from specfleet_vllm.draft_cache import DraftCache
from specfleet_vllm.goodput import Drafter, Forecast, draft_tokens, forecast
from specfleet_vllm.lengths import lengths_up_to
from specfleet_vllm.policy import Mode, Policy
from specfleet_vllm.probe import Probe
from specfleet_vllm.step import DraftPlan, RequestState

_FALLBACK_STEPS = 4
"""In fallback, a probing replica whose draft would pay drafts in one step of this many."""
_BEST_ACCEPTANCE = 0.95
"""At a load where even this acceptance rate would gain nothing, the draft is not probed."""
_FIRST_DRAFT_REQUESTS = 8
"""An untried batch that is not expected to suit the draft, but may, gets a draft of one token for this many."""
_MIN_COVERAGE = 0.2
"""N-grams are expected to fill at least this share of a draft, so that they are never given up for good."""
_SMOOTHING = 0.1
"""The weight of a new value in the running means of reply length and coverage."""


@dataclass(frozen=True)
class Step:
    """A step that has been planned and has not ended."""

    length: int
    """The tokens to draft at its end, for the next step to verify."""
    draft_plan: DraftPlan
    undrafted: list[str]
    """The requests whose drafts the next step must leave out."""
    work: Work
    requests: dict[str, RequestState]
    decoding: int
    """The requests that are past their prompts."""
    drafts: int
    """The draft tokens that it verifies."""
    decodes_only: bool
    verifies_probe: bool


@dataclass(frozen=True)
class Choice:
    """How much to draft, and for which requests."""

    length: int = 0
    requests: Sequence[RequestState] = ()
    is_probe: bool = False
    """Whether the draft is made only to measure acceptance."""


class Planner:
    """Chooses the draft length with the highest goodput within the policy's K."""

    def __init__(
        self, drafter: Drafter, largest_k: int, draft_cache: DraftCache | None, *, graphs: bool = False
    ) -> None:
        """Only a `Drafter.MODEL` has a `draft_cache`. `graphs` says whether steps run as CUDA graphs."""
        self.stats = Stats()
        self._drafter = drafter
        self._largest_k = largest_k
        self._draft_cache = draft_cache
        self._graphs = graphs
        self._costs = CostModel()
        self._acceptance = Acceptance()
        self._probe = Probe()
        self._baseline = Baseline()
        self._baseline_goes_on = False
        """Timing plain decoding takes two steps without drafting, since the first still verifies a draft."""
        self._savings = SavingsMeter(self.stats.savings)
        self._joined_at: dict[str, float] = {}
        """By the id of each request that has reached the end of its prompt: what the meter's `join` returned."""
        self._slowdown = 1.0
        """Measured time over predicted, in the last step that only decoded."""
        self._steps = 0
        self._longest_tried = 0
        self._probing = False
        self._drafts_asked = 0
        self._coverage = 1.0
        """The share of the draft tokens asked for that are made. N-grams often find none."""
        self._typical_output_tokens = 256.0

    def admit(self, request: RequestState) -> None:
        if self._draft_cache:
            self._draft_cache.admit(request)

    def finish(self, request_id: str, output_tokens: int) -> None:
        self._typical_output_tokens += _SMOOTHING * (output_tokens - self._typical_output_tokens)
        if request_id in self._joined_at:
            self._savings.leave(self._joined_at.pop(request_id), output_tokens)
        if not self._joined_at:
            self._savings.go_idle()

    def plan(self, requests: Sequence[RequestState], policy: Policy, *, drafts_to_verify: int) -> Step:
        self._steps += 1
        self._update_coverage(drafts_to_verify)
        verifies_probe = self._probing
        decodes_only = sum(request.new_tokens for request in requests) == len(requests) + drafts_to_verify
        skips_drafts = decodes_only and (self._baseline.is_due or self._baseline_goes_on)
        self._baseline_goes_on = skips_drafts and self._baseline.is_due and drafts_to_verify > 0
        choice = self._choose(requests, policy, skips_drafts=skips_drafts)
        length = choice.length
        self._probing = choice.is_probe
        self._longest_tried = max(self._longest_tried, length)

        draft_plan = DraftPlan()
        if self._draft_cache:
            draft_plan = (
                self._draft_cache.run(requests, choice.requests) if length else self._draft_cache.rest(requests)
            )
        drafted = {request.id for request in choice.requests if request.drafted_tokens is None and request.samples}
        self._drafts_asked = length * len(drafted)
        work = self._work(requests, length, draft_plan, verifies=drafts_to_verify > 0)
        if skips_drafts or (decodes_only and not drafts_to_verify and not length):
            self._baseline.restart()
        elif length:
            self._baseline.count_drafted_step()
        starting = [request for request in requests if request.samples and request.id not in self._joined_at]
        for request in starting:
            self._joined_at[request.id] = self._savings.join(request.output_tokens + 1)
        return Step(
            length=length,
            draft_plan=draft_plan,
            undrafted=[request.id for request in requests if request.id not in drafted] if length else [],
            work=work,
            requests={request.id: request for request in requests},
            decoding=sum(request.samples for request in requests) - len(starting),
            drafts=drafts_to_verify,
            decodes_only=decodes_only,
            verifies_probe=verifies_probe,
        )

    def update(self, step: Step, verified: Mapping[str, tuple[int, int]], *, work: Work, seconds: float) -> None:
        """Learns from a step. `verified` has each draft's length and accepted tokens; `work` was done in `seconds`."""
        trials = 0
        hits = 0
        emitted = 0
        reports_trials = self._drafter is not Drafter.NGRAM
        for request_id, (drafted, accepted) in verified.items():
            request = step.requests[request_id]
            reached = self._acceptance.add(request.acceptance, drafted=drafted, accepted=accepted)
            trials += reached
            hits += accepted
            emitted += min(accepted, max(0, request.max_tokens - request.output_tokens - 1))
            if reports_trials and not step.verifies_probe:
                for position in range(reached):
                    self.stats.trials_per_position[position] += 1
        if reports_trials:
            self.stats.trials += trials
            self.stats.hits += hits
        records = [request.acceptance for request in step.requests.values()]
        self._acceptance.end_step(records, hits=hits)
        self._probe.end_step(seconds, trials=trials, rate=self._acceptance.batch_rate(records))
        self._costs.observe(work, seconds)
        self._count_savings(step, work, emitted=emitted, seconds=seconds)

    def _choose(self, requests: Sequence[RequestState], policy: Policy, *, skips_drafts: bool) -> Choice:
        ngram = self._drafter is Drafter.NGRAM
        max_length = policy.max_length(self._largest_k, ngram=ngram)
        if not self._costs.ready or policy.mode is Mode.DISABLED:
            return Choice()
        if policy.mode is Mode.FIXED:
            return Choice(max_length, requests)
        if not any(request.samples for request in requests):
            return Choice()
        if max_length:
            return self._choose_adaptively(requests, max_length, skips_drafts=skips_drafts)
        return self._choose_in_fallback(requests) if policy.probe and not ngram else Choice()

    def _choose_adaptively(self, requests: Sequence[RequestState], max_length: int, *, skips_drafts: bool) -> Choice:
        estimate, outlook = self._look_ahead(requests, max_length)
        choice = self._best_draft(requests, estimate, outlook) or self._first_draft(requests, estimate, outlook)
        if choice:
            return Choice() if skips_drafts else choice
        return self._probe_draft(requests) if outlook.would_pay(_BEST_ACCEPTANCE) else Choice()

    def _choose_in_fallback(self, requests: Sequence[RequestState]) -> Choice:
        estimate, outlook = self._look_ahead(requests, self._largest_k)
        if self._steps % _FALLBACK_STEPS == 0:
            choice = self._best_draft(requests, estimate, outlook) or self._first_draft(requests, estimate, outlook)
            if choice:
                return replace(choice, is_probe=True)
        return self._probe_draft(requests)

    def _look_ahead(self, requests: Sequence[RequestState], max_length: int) -> tuple[Estimate, Forecast]:
        estimate = self._acceptance.estimate([request.acceptance for request in requests], max_length)
        outlook = self._forecast(requests, estimate.survival, max_length)
        if self._longest_tried and self._drafter is not Drafter.NGRAM:
            self.stats.level_cost = outlook.level_cost()
        return estimate, outlook

    def _best_draft(self, requests: Sequence[RequestState], estimate: Estimate, outlook: Forecast) -> Choice | None:
        """The draft with the highest expected goodput, if any beats plain decoding."""
        # Only some requests find an n-gram, so a few of them would be no sample.
        budget_tokens = sys.maxsize if self._drafter is Drafter.NGRAM else estimate.budget_tokens
        affordable = max(1, budget_tokens // sum(request.samples for request in requests))
        # An untried length may be very slow, so lengths grow in steps.
        length = outlook.best_length(at_most=min(2 * self._longest_tried + 2, affordable))
        return Choice(length, _least_behind(requests, budget_tokens // length)) if length else None

    def _first_draft(self, requests: Sequence[RequestState], estimate: Estimate, outlook: Forecast) -> Choice | None:
        """A small draft for an untried batch, which may suit the draft as well as the best recent traffic did."""
        if self._drafter is Drafter.NGRAM or not estimate.is_untried:
            return None
        if not outlook.would_pay(self._acceptance.best_rate):
            return None
        self._acceptance.decay_best_rate()
        return Choice(1, _least_behind(requests, _FIRST_DRAFT_REQUESTS))

    def _probe_draft(self, requests: Sequence[RequestState]) -> Choice:
        room_tokens = self._draft_cache.room_tokens(requests) if self._draft_cache else 0
        probed = self._probe.choose(requests, self._costs, self._drafter, room_tokens=room_tokens)
        return Choice(1, probed, is_probe=True) if probed else Choice()

    def _forecast(self, requests: Sequence[RequestState], survival: Vector, max_length: int) -> Forecast:
        return forecast(
            requests,
            survival,
            lengths=lengths_up_to(max_length, graphs=self._graphs),
            costs=self._costs,
            drafter=self._drafter,
            coverage=self._coverage,
            lag_tokens=self._draft_cache.lag_tokens(requests) if self._draft_cache else 0,
            typical_output_tokens=self._typical_output_tokens,
        )

    def _update_coverage(self, drafts_made: int) -> None:
        if self._drafter is Drafter.NGRAM and self._drafts_asked:
            found = min(1, drafts_made / self._drafts_asked)
            self._coverage = max(_MIN_COVERAGE, self._coverage + _SMOOTHING * (found - self._coverage))

    def _work(self, requests: Sequence[RequestState], length: int, draft_plan: DraftPlan, *, verifies: bool) -> Work:
        target_tokens = sum(request.new_tokens for request in requests)
        passes = self._drafter.passes(length)
        catch_up_tokens = sum(len(span) + 1 for span in draft_plan.catch_up.values())
        return Work(
            requests=len(requests),
            context_tokens=sum(request.computed_tokens for request in requests),
            target_tokens=target_tokens,
            verifies=verifies,
            draft_passes=passes + bool(catch_up_tokens),
            draft_tokens=draft_tokens(self._drafter, passes, len(requests), target_tokens) + catch_up_tokens,
        )

    def _count_savings(self, step: Step, work: Work, *, emitted: int, seconds: float) -> None:
        """Scales the measured time by a ratio of two predictions, so that a plain step counts as exactly plain.

        `emitted` is the accepted draft tokens that their replies had room for.
        """
        if not self._costs.ready:  # so nothing is drafted yet
            self._savings.count_time(seconds, BySource())
            self._savings.count_tokens(BySource(), decoded=step.decoding, batch=step.decoding, step_s=0, batch_step_s=0)
            return
        undrafted = Work(work.requests, work.context_tokens, target_tokens=work.target_tokens - step.drafts)
        batch = self._savings.plain_batch(step.decoding)
        plain = [Work(count, work.context_tokens * count // work.requests, count) for count in (step.decoding, batch)]
        predicted_s, _ = self._costs.predict([work, undrafted, *plain])
        step_s, undrafted_s, decoding_s, batch_s = predicted_s.tolist()
        plain_s = seconds * min(1, undrafted_s / step_s)
        if step.decodes_only:
            self.stats.decode_s += seconds
            self.stats.plain_s += plain_s * (1 + emitted / work.requests)
            self._slowdown = plain_s / undrafted_s
        self._savings.count_time(seconds, self._credit(seconds - plain_s))
        self._savings.count_tokens(
            self._credit(emitted),
            decoded=step.decoding,
            batch=batch,
            step_s=self._slowdown * decoding_s,
            batch_step_s=self._slowdown * batch_s,
        )

    def _credit(self, amount: float) -> BySource:
        """vLLM has one source of drafts at a time."""
        return BySource(lookup=amount) if self._drafter is Drafter.NGRAM else BySource(draft=amount)


def _least_behind(requests: Sequence[RequestState], count: int) -> Sequence[RequestState]:
    """The requests to draft for, if only so many may. Where all fit, those still in prefill catch up too."""
    sampling = [request for request in requests if request.samples]
    if count >= len(sampling):
        return requests
    return sorted(sampling, key=lambda request: request.lag_tokens)[:count]

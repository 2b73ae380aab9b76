"""vLLM's schedulers, with each step's draft length chosen by the planner.

`compatibility.py` lists every private name that this file uses.
"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import vllm
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from specfleet_vllm import compatibility
from specfleet_vllm.channel import Channel
from specfleet_vllm.cost_model import Work
from specfleet_vllm.draft_cache import DraftCache
from specfleet_vllm.draft_memory import draft_kv_share
from specfleet_vllm.goodput import Drafter
from specfleet_vllm.planner import Planner, Step
from specfleet_vllm.policy import Mode, Policy
from specfleet_vllm.step import CHECK_REQUEST_PREFIX, PLAN_ATTRIBUTE, RequestState


def create_scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """The value of `--scheduler-cls`. vLLM decides on asynchronous scheduling only after it has read its arguments."""
    scheduler: Any = AsyncGoodputScheduler if vllm_config.scheduler_config.async_scheduling else GoodputScheduler
    change = compatibility.first_change(Path(vllm.__file__).parent, compatibility.TENANT_SCHEDULING_RELIANCES)
    if not change:  # K can change either way.
        from specfleet_vllm.tenant_scheduler import TenantScheduler

        scheduler = type("TenantGoodputScheduler", (scheduler, TenantScheduler), {})
    return scheduler(vllm_config=vllm_config, **arguments)


class GoodputScheduler(Scheduler):  # type: ignore[misc]
    """Leaves the batch to vLLM, and sets how many tokens to draft for it."""

    holds_requests = False
    """Set by `TenantScheduler` while requests take turns. Their drafts would be dropped before their next step."""

    def __init__(self, *, vllm_config: Any, kv_cache_config: Any, **arguments: Any) -> None:
        super().__init__(vllm_config=vllm_config, kv_cache_config=kv_cache_config, **arguments)
        drafter = _drafter(vllm_config)
        self._drafter = drafter
        draft_cache = None
        if drafter is Drafter.MODEL:
            draft_cache = DraftCache(
                block_size=self.hash_block_size,
                max_blocks=kv_cache_config.num_blocks,
                max_pass_tokens=vllm_config.scheduler_config.max_num_batched_tokens // 2,
            )
        largest_k = vllm_config.speculative_config.num_speculative_tokens
        self._planner = Planner(drafter, largest_k, draft_cache, graphs=not vllm_config.model_config.enforce_eager)
        self._planner.stats.draft_kv_share = draft_kv_share(vllm_config, kv_cache_config)
        self._channel = Channel.open()
        self._channel.write_stats(self._planner.stats)
        self._states: dict[tuple[str, int], RequestState] = {}
        """By request id and number of preemptions, since a preempted request loses its KV."""
        self._undrafted: list[str] = []
        self._in_flight: dict[int, tuple[Step, float]] = {}
        """By the id of its `SchedulerOutput`: each unfinished step, and when it was scheduled."""
        self._last_output_at = 0.0

    def schedule(self, *arguments: Any, **keywords: Any) -> Any:
        for request_id in self._undrafted:
            if request_id in self.requests:
                self.requests[request_id].spec_token_ids = []
        self._undrafted = []
        return super().schedule(*arguments, **keywords)

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        """vLLM calls this once the batch is final, and before it reserves places for the next step's drafts."""
        if scheduler_output.num_scheduled_tokens:
            scheduled = scheduler_output.num_scheduled_tokens.items()
            requests = [self._state(self.requests[request_id], tokens) for request_id, tokens in scheduled]
            drafts = sum(map(len, scheduler_output.scheduled_spec_decode_tokens.values()))
            policy = self._channel.read_policy()
            if getattr(scheduler_output, "skip_drafts", False) and all(request.samples for request in requests):
                policy = Policy(Mode.DISABLED)  # every reply ends in this step
            is_check = all(request.id.startswith(CHECK_REQUEST_PREFIX) for request in requests)
            if is_check or self.holds_requests:
                policy = Policy(Mode.DISABLED)
            step = self._planner.plan(requests, policy, drafts_to_verify=drafts)
            scheduler_output.num_spec_tokens_to_schedule = step.length
            setattr(scheduler_output, PLAN_ATTRIBUTE, step.draft_plan)
            self._undrafted = step.undrafted
            if not is_check:
                self._in_flight[id(scheduler_output)] = (step, time.perf_counter())
        super()._update_after_schedule(scheduler_output)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if id(scheduler_output) in self._in_flight:
            step, scheduled_at = self._in_flight.pop(id(scheduler_output))
            now = time.perf_counter()
            seconds = now - max(scheduled_at, self._last_output_at)
            self._last_output_at = now
            verified = _verified_drafts(scheduler_output, model_runner_output, self._drafter)
            # An asynchronous scheduler may run a request once more after its end, on text that nobody reads.
            verified = {request_id: each for request_id, each in verified.items() if request_id in self.requests}
            self._planner.update(step, verified, work=self._timed_work(step.work), seconds=seconds)
            self._channel.write_stats(self._planner.stats)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _free_request(self, request: Any, *arguments: Any, **keywords: Any) -> Any:
        for preemptions in range(request.num_preemptions + 1):
            self._states.pop((request.request_id, preemptions), None)
        if not request.request_id.startswith(CHECK_REQUEST_PREFIX):
            self._planner.finish(request.request_id, request.num_output_tokens)
        self._channel.write_stats(self._planner.stats)
        return super()._free_request(request, *arguments, **keywords)

    def _timed_work(self, work: Work) -> Work:
        """The work that was done between the previous step's output and this one's."""
        return work

    def _state(self, request: Any, new_tokens: int) -> RequestState:
        """The planner's view of a request, brought up to this step."""
        key = (request.request_id, request.num_preemptions)
        if key not in self._states:
            self._states[key] = RequestState(
                id=request.request_id,
                max_tokens=request.max_tokens,
                block_hashes=request.block_hashes,
                cached_tokens=request.num_computed_tokens,
                prefill_tokens=request.num_tokens - request.num_computed_tokens,
            )
            self._planner.admit(self._states[key])
        state = self._states[key]
        # An asynchronous scheduler counts drafts in flight as computed, though some will be rejected.
        state.computed_tokens = min(request.num_computed_tokens, request.num_tokens - 1)
        state.unconfirmed_tokens = request.num_computed_tokens - state.computed_tokens
        state.new_tokens = new_tokens
        state.max_tokens = request.max_tokens  # each turn of a streaming session has its own
        state.output_tokens = request.num_output_tokens
        state.samples = request.num_computed_tokens + new_tokens >= request.num_tokens
        return state


class AsyncGoodputScheduler(GoodputScheduler, AsyncScheduler):  # type: ignore[misc]
    """The same over the scheduler that GPUs use, which plans a step while the one before it runs."""

    _previous_work = Work(requests=0, context_tokens=0, target_tokens=0)

    def _timed_work(self, work: Work) -> Work:
        """A step's output leaves before its draft is made, so that draft's time falls to the next step."""
        previous = self._previous_work
        self._previous_work = work
        return replace(work, draft_passes=previous.draft_passes, draft_tokens=previous.draft_tokens)


def _drafter(vllm_config: Any) -> Drafter:
    method = vllm_config.speculative_config.method
    if method == "ngram":
        return Drafter.NGRAM
    return Drafter.MODEL if method == "draft_model" and _can_catch_up(vllm_config) else Drafter.HEAD


def _can_catch_up(vllm_config: Any) -> bool:
    """Whether the draft model's KV can be computed later, from what each worker knows. If not, it runs as a head."""
    parallel = vllm_config.parallel_config
    draft = vllm_config.speculative_config.draft_model_config
    return not (
        # A recurrent state cannot be rewound.
        draft.is_hybrid
        or draft.is_attention_free
        # The blocks behind a window are freed, so a catch-up would write into another request's.
        or draft.get_sliding_window()
        or draft.attention_chunk_size
        or vllm_config.cache_config.sliding_window
        or parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1
        # A connector may wait for every layer of a step.
        or (vllm_config.kv_transfer_config and not vllm_config.cache_config.kv_offloading_size)
        # The first model runner then holds placeholders for the output tokens.
        or (vllm_config.scheduler_config.async_scheduling and not getattr(vllm_config, "use_v2_model_runner", True))
    )


def _verified_drafts(scheduler_output: Any, model_runner_output: Any, drafter: Drafter) -> dict[str, tuple[int, int]]:
    """By request: the length of the draft that the step verified, and how many of its tokens were accepted."""
    request_ids = model_runner_output.req_ids
    # vLLM's adaptive verification may cut a draft short, which is no miss. An n-gram that was not found is one, since
    # the target computes its places all the same.
    lengths = getattr(model_runner_output, "num_verified_tokens_per_req", None)
    if lengths is None or drafter is Drafter.NGRAM:
        lengths = [len(scheduler_output.scheduled_spec_decode_tokens.get(each, ())) for each in request_ids]
    outputs = zip(request_ids, lengths, model_runner_output.sampled_token_ids, strict=False)
    return {request_id: (length, len(tokens) - 1) for request_id, length, tokens in outputs if length and tokens}

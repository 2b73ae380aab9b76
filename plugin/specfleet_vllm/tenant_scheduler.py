"""vLLM's schedulers, made strict between tenants' priorities and fair between tenants of one.

While tenants compete, each step is vLLM's own, over the requests and the tokens that `TenantPolicy` allows it.
`compatibility.py` lists every private name that this file uses.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.request_queue import SchedulingPolicy, create_request_queue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import RequestStatus

from specfleet_store.tenants import Tenant
from specfleet_vllm.step_limit import StepLimit
from specfleet_vllm.tenant_policy import Capacity, TenantPlan, TenantPolicy


def create_scheduler(*, vllm_config: Any, **arguments: Any) -> "TenantScheduler":
    """The scheduler of a server whose K is fixed, or that has no draft."""
    scheduler = AsyncTenantScheduler if vllm_config.scheduler_config.async_scheduling else TenantScheduler
    return scheduler(vllm_config=vllm_config, **arguments)


class TenantScheduler(Scheduler):  # type: ignore[misc]
    """With no tenants, or only one, it leaves everything to vLLM."""

    policy: Any
    running: list[Any]
    waiting: Any
    max_num_scheduled_tokens: int

    def __init__(self, *, vllm_config: Any, kv_cache_config: Any, **arguments: Any) -> None:
        super().__init__(vllm_config=vllm_config, kv_cache_config=kv_cache_config, **arguments)
        config = vllm_config.scheduler_config
        steps_ahead = vllm_config.parallel_config.pipeline_parallel_size + bool(config.async_scheduling)
        self._step_limit = StepLimit(steps_ahead, time.monotonic)
        capacity = Capacity(
            places=self.max_num_active_reqs,
            step_tokens=self.max_num_scheduled_tokens,
            kv_tokens=kv_cache_config.num_blocks * self.block_size,
            adapters=self.lora_config.max_loras if self.lora_config else 0,
        )
        self._tenants = TenantPolicy(capacity, self._step_limit if config.enable_chunked_prefill else None)
        self._unfinished_steps: dict[int, tuple[TenantPlan | None, float]] = {}
        """By the id of its `SchedulerOutput`: each step's plan, and when it was scheduled."""
        self._last_step_ended_at = 0.0
        self._is_stalled = False
        """Whether the last plan let vLLM schedule nothing. It may need more tokens at once, as for an image."""
        self.holds_requests = False
        """Whether some running requests skip the step that is being scheduled."""

    def add_request(self, request: Any) -> None:
        if request.request_id not in self.requests:  # A streaming session adds each of its inputs under one id.
            self._tenants.on_added(request.request_id, Tenant.from_headers(request.trace_headers or {}))
        super().add_request(request)

    def _free_request(self, request: Any, *arguments: Any, **keywords: Any) -> Any:
        self._tenants.on_removed(request.request_id)
        return super()._free_request(request, *arguments, **keywords)

    def schedule(self, *arguments: Any, **keywords: Any) -> Any:
        plan = self._plan() if self._tenants.is_contended else None
        if plan is None:
            output = super().schedule(*arguments, **keywords)
        else:
            with self._following(plan), self._noting_refusals():
                output = super().schedule(*arguments, **keywords)
            self._tenants.on_scheduled(output.num_scheduled_tokens)
        if output.num_scheduled_tokens:
            self._unfinished_steps[id(output)] = (plan, time.perf_counter())
        self._is_stalled = plan is not None and not (self._unfinished_steps or plan.victims)
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if id(scheduler_output) in self._unfinished_steps:
            plan, scheduled_at = self._unfinished_steps.pop(id(scheduler_output))
            now = time.perf_counter()
            seconds = now - max(scheduled_at, self._last_step_ended_at)
            self._last_step_ended_at = now
            scheduled = scheduler_output.num_scheduled_tokens
            if plan and plan.is_limited:
                self._step_limit.on_limited_step(sum(scheduled.values()), seconds)
            elif plan and any(request.request_id in scheduled for request in plan.urgent_prompts):
                self._step_limit.on_urgent_prompt(seconds)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _plan(self) -> TenantPlan:
        by_priority = self.policy == SchedulingPolicy.PRIORITY
        running = sorted(self.running, key=lambda each: (each.priority if by_priority else 0, each.arrival_time))
        plan = self._tenants.plan(running, self.waiting, self.kv_holding_waiting, self._is_ready)
        if self._is_stalled and not plan.victims:
            plan.held = []
            plan.max_tokens = self.max_num_scheduled_tokens
            plan.is_limited = False
            plan.urgent_prompts = []
        return plan

    def _is_ready(self, request: Any) -> bool:
        awaits_output = request.num_stale_output_tokens and not request.drop_stale_output
        return self._handle_blocked_waiting_request(request) and not awaits_output

    @contextmanager
    def _following(self, plan: TenantPlan) -> Iterator[None]:
        """Shows vLLM the plan's queues and limit in place of its own, and afterwards carries its changes over."""
        self.running = list(plan.running)
        for victim in plan.victims:
            self._preempt_request(victim, time.monotonic(), drop_stale_output=self.requires_kv_delivery)
        eligible_steps = {request: request.next_decode_eligible_step for request in plan.held}
        for request in plan.held:
            request.next_decode_eligible_step = self.current_step + 2
            request.spec_token_ids = []  # A model runner may keep a draft only for the step after it was made.
        own_queue = self.waiting
        own_policy = self.policy
        own_max_tokens = self.max_num_scheduled_tokens
        self.waiting = create_request_queue(SchedulingPolicy.FCFS)
        for request in plan.admissible:
            self.waiting.add_request(request)
        self.policy = SchedulingPolicy.FCFS
        self.max_num_scheduled_tokens = plan.max_tokens
        self.holds_requests = bool(plan.held)
        try:
            yield
        finally:
            left = list(self.waiting)
            self.waiting = own_queue
            self.policy = own_policy
            self.max_num_scheduled_tokens = own_max_tokens
            self.holds_requests = False
            for request, step in eligible_steps.items():
                request.next_decode_eligible_step = step
            offered = set(plan.admissible)
            started = offered.difference(left)
            if started:
                own_queue.remove_requests(started)
            for request in reversed(left):
                if request not in offered:
                    own_queue.prepend_request(request)

    @contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        """Only vLLM can tell whether a request fits, since that depends on its cached prefix and the model's layers."""
        manager = self.kv_cache_manager
        stock_allocate = manager.allocate_slots

        def allocate_slots(request: Any, *arguments: Any, **keywords: Any) -> Any:
            blocks = stock_allocate(request, *arguments, **keywords)
            if blocks is None and request.status != RequestStatus.RUNNING:
                self._tenants.on_refused(request)
            return blocks

        manager.allocate_slots = allocate_slots
        try:
            yield
        finally:
            manager.allocate_slots = stock_allocate


class AsyncTenantScheduler(TenantScheduler, AsyncScheduler):  # type: ignore[misc]
    """The same over the scheduler that GPUs use, which plans a step while the one before it runs."""

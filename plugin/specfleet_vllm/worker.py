"""Makes each worker's draft model follow the scheduler's plan: rest at K = 0, and catch up afterwards.

vLLM lets a worker extension add methods but not replace any. So importing this module wraps the method through which
every step reaches a worker. `compatibility.py` lists the private names in use.
"""

import inspect
import logging
from typing import Any

from vllm.v1.worker.worker_base import WorkerWrapperBase

from specfleet_vllm import cpu_lora, cpu_sampling
from specfleet_vllm.model_runners import RunnerV1, RunnerV2
from specfleet_vllm.step import PLAN_ATTRIBUTE, DraftPlan

log = logging.getLogger("vllm.specfleet")


class DraftGate:
    """Stands in for the `propose` method of a model runner's draft."""

    def __init__(self, runner: RunnerV1 | RunnerV2) -> None:
        self.plan = DraftPlan()
        self._runner = runner
        self._propose = runner.draft.propose
        self._signature = inspect.signature(self._propose)
        self._broken = False
        runner.draft.propose = self.propose

    def propose(self, *positional: Any, **keywords: Any) -> Any:
        plan = self.plan
        self.plan = DraftPlan()  # a pass that no scheduler planned, such as a warm-up, runs as it is
        arguments = self._signature.bind(*positional, **keywords).arguments
        if not (plan.run or self._broken):
            return self._runner.no_drafts(arguments)
        if plan.catch_up and not self._broken:
            try:
                self._propose(**self._runner.catch_up_arguments(arguments, plan.catch_up))
            except (AttributeError, TypeError, ValueError, LookupError, AssertionError):
                # A change in vLLM that the check at start cannot see must not end the replies in flight.
                log.exception("The draft cannot catch up in this vLLM, so from now on it also runs at K = 0")
                self._broken = True
        return self._propose(**arguments)


class WorkerExtension:
    """The value of `--worker-extension-cls`. vLLM makes it a base of its worker class."""

    model_runner: Any
    specfleet_gate: DraftGate | None = None

    def specfleet_follow(self, plan: DraftPlan) -> None:
        if self.specfleet_gate is None:
            if plan == DraftPlan():
                return
            runner = (RunnerV2 if hasattr(self.model_runner, "req_states") else RunnerV1)(self.model_runner)
            if runner.draft is None:  # only the last stage of a pipeline has the draft
                return
            self.specfleet_gate = DraftGate(runner)
        self.specfleet_gate.plan = plan


def _execute_model(wrapper: Any, scheduler_output: Any) -> Any:
    wrapper.worker.specfleet_follow(getattr(scheduler_output, PLAN_ATTRIBUTE, DraftPlan()))
    return _stock_execute_model(wrapper, scheduler_output)


_stock_execute_model = WorkerWrapperBase.execute_model
WorkerWrapperBase.execute_model = _execute_model
cpu_sampling.repair()
cpu_lora.repair()

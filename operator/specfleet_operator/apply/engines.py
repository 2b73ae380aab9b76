"""Brings the running engines to the decided policy, draft and adapters, without a restart."""

import asyncio
from collections.abc import Iterator

from specfleet_api.policy import Policy
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.state import AdapterPlan, Decision
from specfleet_operator.runtimes.base import Capability
from specfleet_operator.runtimes.control import ControlClient, draft_worker_addresses
from specfleet_operator.runtimes.registry import RUNTIMES


async def configure_engines(control: ControlClient, observed: Observation, decision: Decision) -> tuple[str, ...]:
    """Sends each pod what it should have and does not report. Returns a message for each call that failed."""
    pods = [(pod, pod.ip) for pod in (*observed.pods, *observed.trial_pods) if pod.ready and pod.ip]
    workers = draft_worker_addresses(pod.ip for pod in observed.draft_workers if pod.ready and pod.ip)
    calls = []
    for pod, policy in _due_policies(observed, decision):
        if pod.ip:
            calls.append((pod, "policy", RUNTIMES[pod.runtime].send_policy(control, pod.ip, observed.token, policy)))
    for pod, ip in pods:
        if Capability.SWAP_DRAFT not in RUNTIMES[pod.runtime].capabilities:
            continue
        if pod.name in decision.swaps:
            calls.append((pod, "draft", control.set_draft(ip, observed.token, decision.swaps[pod.name])))
        # An engine with a draft of its own takes no pool, and one of an older template may run another target.
        takes_pool = pod.current and pod.reading.load and not pod.reading.draft
        if takes_pool and (pod.reading.pool or ()) != workers:
            calls.append((pod, "draft pool", control.set_draft_pool(ip, observed.token, workers)))
    plan = decision.adapters
    for pod, ip in pods:
        if pod.adapters_key == plan.key and pod.reading.listed_adapters != set(plan.wanted):
            call = RUNTIMES[pod.runtime].send_adapters(control, ip, observed.token, plan.wanted)
            calls.append((pod, "adapters", call))
    errors, _ = await asyncio.gather(
        asyncio.gather(*(call for _, _, call in calls)), _update_starting_pods(control, observed, plan)
    )
    return tuple(
        f"pod {pod.name} did not take the {setting}: {error}"
        for (pod, setting, _), error in zip(calls, errors, strict=True)
        if error
    )


def _due_policies(observed: Observation, decision: Decision) -> Iterator[tuple[Pod, Policy]]:
    """The ready pods that report another policy than theirs, and those that withhold service under an earlier limit."""
    own = [(pod, decision.policy_for(pod.name)) for pod in (*observed.pods, *observed.trial_pods)]
    canaries = [(pod, decision.canary.policy) for pod in observed.canary_pods if pod.current]
    for pod, policy in (*own, *canaries):
        is_released = pod.reading.withheld and policy.admits(pod.reading.bits_per_byte)
        if is_released or (pod.ready and pod.takes_policy and not pod.reading.has_policy(policy)):
            yield pod, policy


async def _update_starting_pods(control: ControlClient, observed: Observation, plan: AdapterPlan) -> None:
    """Sends the adapters to the pods that are loading their model, since the list may have changed after they read it.

    Their adapters are not read, and they may not listen yet, so this is done in every pass and an error means nothing.
    """
    await asyncio.gather(
        *(
            RUNTIMES[pod.runtime].send_adapters(control, pod.ip, observed.token, plan.at_start)
            for pod in (*observed.pods, *observed.trial_pods)
            if pod.ip and pod.adapters_key == plan.key and not (pod.ready or pod.has_served or pod.waiting)
        )
    )

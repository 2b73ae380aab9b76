"""Credits what the engines saved since the last pass, and judges whether the draft earns its memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from specfleet_api.resource import GPU
from specfleet_api.savings import DraftMemory, MemoryVerdict
from specfleet_operator.observe.snapshot import Pod
from specfleet_operator.policy.learning_state import LearningState
from specfleet_operator.status.savings.figures import HOUR_S, rounded

SHORT_KV_USAGE = 0.7
"""From this usage on, KV limits a replica: autoscaling holds it near 0.8, and soon after that requests wait."""
_LEAST_BUSY_S = 10
"""The draft's memory is not judged on less work."""


@dataclass(frozen=True)
class Credits:
    """Device-seconds: those in steps, and those saved, net of the time that speculation took."""

    busy_s: float = 0
    draft_s: float = 0
    lookup_s: float = 0
    learning_s: float = 0

    @property
    def saved_s(self) -> float:
        return self.draft_s + self.lookup_s + self.learning_s


def replica_devices(pod: Pod) -> int:
    """The GPUs of the replica that this pod is or leads, or 1 on CPUs."""
    gpus = pod.requests.get(GPU, "")
    return max(1, int(gpus) * pod.nodes) if gpus.isdecimal() else 1


def credit(pods: Sequence[Pod], learning: LearningState) -> Credits:
    """With the base draft, a learned version's steps would have taken its `gain` times as long.

    That is learning's part of the draft's saving, and at most all of it, since a base draft that loses is not used.
    """
    gains = {learning.name_of(each.version): each.gain for each in learning.history if each.gain and each.version}
    total = Credits()
    for pod in pods:
        reading = pod.reading
        counts = reading.savings
        if counts is None:
            continue
        devices = replica_devices(pod)
        gain = gains.get(reading.draft.learned, 1) if reading.draft else 1
        decode_s = reading.work.decode_s if reading.work and counts.draft_saved_s else 0
        learned_s = min((gain - 1) * decode_s, max(0, counts.draft_s))
        total = Credits(
            busy_s=total.busy_s + devices * counts.busy_s,
            draft_s=total.draft_s + devices * (counts.draft_s - learned_s),
            lookup_s=total.lookup_s + devices * counts.lookup_s,
            learning_s=total.learning_s + devices * learned_s,
        )
    return total


def unmeasured_s(pods: Sequence[Pod], elapsed_s: float, *, was_serving: bool, now: float) -> float:
    """The device-seconds of ready replicas that no counts cover. A replica that was loading has missed nothing.

    A pause between passes is a gap, as when the operator was away, only if there was traffic before it. Otherwise it
    is the quiet in which nothing had to be counted. The passes in that quiet wrote nothing, but they did measure: so a
    pod without counts has missed only the time since its counters were last read.
    """
    total_s = 0.0
    for pod in pods:
        counts = pod.reading.savings
        if counts is None:
            ready_s = max(0, now - (pod.ready_since or 0))
            unread_s = elapsed_s if pod.savings_read_ago_s is None else pod.savings_read_ago_s
            total_s += replica_devices(pod) * min(elapsed_s, ready_s, unread_s)
        elif was_serving and elapsed_s > 2 * counts.seconds + 1:
            total_s += replica_devices(pod) * (elapsed_s - counts.seconds)
    return total_s


def judge_memory(memory: DraftMemory | None, pods: Sequence[Pod]) -> DraftMemory | None:
    """Sets the time that the draft saves against its share of the devices, for as long as they are short of KV.

    Memory that no request wants costs nothing.
    """
    for pod in pods:
        reading = pod.reading
        share = reading.draft_kv_share
        if share is None:
            continue
        memory = (memory or DraftMemory()).model_copy(update={"kv_share": round(share, 3)})
        counts = reading.savings
        if not (counts and counts.busy_s):
            continue
        hours = replica_devices(pod) / HOUR_S
        is_short = reading.load is not None and reading.load.kv_usage >= SHORT_KV_USAGE
        is_short |= reading.traffic is not None and reading.traffic.preemptions > 0
        memory = DraftMemory(
            kv_share=memory.kv_share,
            busy_hours=rounded(memory.busy_hours + hours * counts.busy_s),
            saved_hours=rounded(memory.saved_hours + hours * counts.draft_s),
            cost_hours=rounded(memory.cost_hours + hours * counts.seconds * share * is_short),
        )
    if memory is None or memory.busy_hours * HOUR_S < _LEAST_BUSY_S:
        return memory
    earns = memory.saved_hours > memory.cost_hours
    return memory.model_copy(update={"verdict": MemoryVerdict.EARNS if earns else MemoryVerdict.DOES_NOT_EARN})

"""Chooses the LoRA adapters that running pods are told of and that new ones start with, and judges how that goes."""

from specfleet_api.adapters import AdapterState
from specfleet_api.resource import Adapter, Spec
from specfleet_operator.causes import Cause
from specfleet_operator.kube.manifests import digest
from specfleet_operator.kube.names import ADAPTERS_KEY_PREFIX
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.draft_swap import target_key
from specfleet_operator.policy.state import AdapterPlan, AdaptersState, Change
from specfleet_operator.runtimes.reading import AdapterReport

LOADING = "LoadingAdapters"
FAILED = "AdapterFailed"
_NAMED = 3
"""The most failures that a condition names."""


def config_key(spec: Spec) -> str:
    """The ConfigMap's key for the adapters of the spec's target. A pod of another target must not get them."""
    return ADAPTERS_KEY_PREFIX + target_key(spec)


def follow_spec(spec: Spec, observed: Observation, state: AdaptersState) -> tuple[AdaptersState, Change | None]:
    """Records the spec's adapters, which of them serve, and the versions that stand in for those that do not load."""
    wanted = spec.target.adapters or []
    key = config_key(spec)
    listed = {adapter.name: digest([key, adapter.to_manifest()]) for adapter in wanted}
    pods = [pod for pod in observed.ready if pod.adapters_key == key]
    unchanged = {name for name in listed if listed[name] == state.listed.get(name)}
    earlier = {each.name: each for each in state.stand_ins if each.name in unchanged}
    stand_ins = (_stand_in(adapter, pods, earlier.get(adapter.name)) for adapter in wanted)
    served = _served_names(observed, state.served)
    recorded = AdaptersState(
        listed=listed,
        served=tuple(name for name in listed if name in served),
        stand_ins=tuple(filter(None, stand_ins)),
    )
    return recorded, _describe(state.listed, listed)


def _served_names(observed: Observation, earlier: tuple[str, ...]) -> set[str]:
    """The adapters that a ready pod serves. One whose metrics could not be read may still serve the `earlier` ones."""
    names: set[str] = set()
    for pod in observed.ready:
        names.update(pod.reading.serving_adapters if pod.reading.load else earlier)
    return names


def _stand_in(wanted: Adapter, pods: list[Pod], earlier: Adapter | None) -> Adapter | None:
    """The version that a pod goes on serving under this name, once the wanted one has failed and until it loads."""
    if any(_serves(pod, wanted) for pod in pods):
        return None
    for pod in pods:
        serving = pod.reading.serving_adapters.get(wanted.name)
        if serving and _failure(pod, wanted):
            return Adapter.of(serving) or earlier
    return earlier


def _describe(old: dict[str, str], new: dict[str, str]) -> Change | None:
    edits = {
        "added": [name for name in new if name not in old],
        "replaced": [name for name in new if old.get(name, new[name]) != new[name]],
        "removed": [name for name in old if name not in new],
    }
    text = "; ".join(f"{verb} {', '.join(names)}" for verb, names in edits.items() if names)
    return Change("SetAdapters", text) if text else None


def plan(spec: Spec, state: AdaptersState) -> AdapterPlan:
    wanted = spec.target.adapters or []
    stand_ins = {each.name: each for each in state.stand_ins}
    return AdapterPlan(
        key=config_key(spec),
        wanted=tuple(adapter.choice for adapter in wanted),
        at_start=tuple(stand_ins.get(adapter.name, adapter).choice for adapter in wanted),
        required=frozenset(state.served),
    )


def verdict(spec: Spec, observed: Observation) -> tuple[bool | None, Cause]:
    """The condition AdaptersLoaded: whether it holds, where None is unknown, and why."""
    wanted = spec.target.adapters or []
    pods = [pod for pod in observed.ready if pod.current and pod.reading.load]
    if not pods:
        return None, Cause("NoReadyReplica", "no replica of the present spec reports its adapters")
    failures = list(filter(None, (_explain_failure(adapter, pods) for adapter in wanted)))
    if failures:
        more = f". And {len(failures) - _NAMED} more" if len(failures) > _NAMED else ""
        return False, Cause(FAILED, ". ".join(failures[:_NAMED]) + more)
    choices = {adapter.name: adapter.choice for adapter in wanted}
    behind = sum(pod.reading.serving_adapters != choices for pod in pods)
    if behind:
        return False, Cause(LOADING, f"{behind} of {len(pods)} replicas have yet to serve the spec's adapters")
    return True, Cause("Loaded", f"every replica serves {', '.join(choices) or 'no adapter'}")


def _explain_failure(adapter: Adapter, pods: list[Pod]) -> str | None:
    for pod in pods:
        failure = _failure(pod, adapter)
        if failure:
            keeps = ", and keeps its earlier version" if adapter.name in pod.reading.serving_adapters else ""
            return f"pod {pod.name} cannot load adapter {adapter.name}{keeps}: {failure.error}"
    return None


def _serves(pod: Pod, adapter: Adapter) -> bool:
    return pod.reading.serving_adapters.get(adapter.name) == adapter.choice


def _failure(pod: Pod, adapter: Adapter) -> AdapterReport | None:
    failed = (each for each in pod.reading.adapters if each.state in (AdapterState.RETRYING, AdapterState.FAILED))
    return next((each for each in failed if each.choice == adapter.choice), None)

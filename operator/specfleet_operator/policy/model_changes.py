"""Notices a change of the models or the runtime that replaces the pods, and forgets what was measured before it."""

from specfleet_api.resource import Draft, RuntimeName, Spec, Target
from specfleet_operator.kube.manifests import digest
from specfleet_operator.policy.draft_swap import target_key
from specfleet_operator.policy.state import AcceptanceStats, Change, PolicyState


def follow_spec(spec: Spec, state: PolicyState) -> tuple[PolicyState, Change | None]:
    """Records the spec's models. Call it before `draft_swap.follow_spec`, which has the drafts that need no new pod."""
    draft = spec.draft and spec.draft.alone
    target = spec.target.at_start
    recorded = state.replace(runtime=spec.runtime, target=target, fixed_draft=None if spec.swappable else draft)
    old = state.target
    if old is None:
        return recorded, None
    edits = target_edits(state.runtime, old, spec)
    old_draft = state.swap.serving or state.fixed_draft
    swaps = spec.swappable and state.swap.serving and state.swap.basis == target_key(spec)
    if old_draft and draft and not swaps:
        edits += _edits("draft", old_draft, draft)
    if (old.quantization, old.dtype) != (spec.target.quantization, spec.target.dtype):
        recorded = forget_measurements(recorded, restart_k=True)  # it now chooses other tokens, at another cost
    return recorded, Change("RollOut", ", ".join(edits)) if edits else None


def forget_measurements(state: PolicyState, *, restart_k: bool) -> PolicyState:
    basis = digest(state.depth.basis) if restart_k else state.depth.basis  # any other basis makes K start again
    return state.replace(evidence=AcceptanceStats(), depth=state.depth.replace(basis=basis))


def target_edits(runtime: RuntimeName, target: Target, spec: Spec) -> list[str]:
    """How the spec differs from this runtime and target."""
    edits = [] if runtime is spec.runtime else [f"runtime {runtime} -> {spec.runtime}"]
    return edits + _edits("target", target.at_start, spec.target.at_start)


def _edits(path: str, old: Target | Draft, new: Target | Draft) -> list[str]:
    """Each field that differs, as `target.model old -> new`."""
    before = old.model_dump(mode="json", by_alias=True)
    after = new.model_dump(mode="json", by_alias=True)
    return [
        f"{path}.{name} {before.get(name) or 'unset'} -> {after.get(name) or 'unset'}"
        for name in after | before
        if after.get(name) != before.get(name)
    ]

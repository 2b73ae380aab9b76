"""Refuses a spec that would give its author more than a restricted engine pod, and says what to do instead."""

import json
from functools import partial
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from specfleet_api.resource import Spec
from specfleet_api.vllm_rules import refusals
from specfleet_operator.causes import Stall
from specfleet_operator.render.merge import without_nulls
from specfleet_operator.validation.allowlist import Allowlist
from specfleet_operator.validation.models import CONFLICT, GatewayPodTemplate, PodTemplate
from specfleet_operator.validation.rules import SECRETS_RULE, ClaimName, HostPath, StoreClaimName

_ADAPTERS: dict[Any, TypeAdapter[Any]] = {
    kind: TypeAdapter(kind) for kind in (HostPath, ClaimName, StoreClaimName, PodTemplate, GatewayPodTemplate)
}

_REMEDIES = {
    "image": "use spec.image",
    "resources": "use spec.resources",
    "terminationGracePeriodSeconds": "use spec.rollout.drainTimeout",
    "nodeName": "use nodeSelector",
    "serviceAccount": "use serviceAccountName",
    **dict.fromkeys(("command", "args"), "the engine's settings are fields of the spec"),
    **dict.fromkeys(("initContainers", "ephemeralContainers"), "a pod runs only the engine"),
    **dict.fromkeys(("secret", "secretKeyRef", "envFrom", "projected", "csi"), SECRETS_RULE),
}
"""By the name of a field that may not be set."""
_TYPE_COMPLAINTS = {
    "string_type": "must be a string; put it in quotes",
    "model_type": "must be a map",
    "dict_type": "must be a map",
    "list_type": "must be a list",
}
"""Pydantic's type errors in the words of YAML."""
_SHOWN_PROBLEMS = 5
_PROBLEM_CHARS = 400

_Location = tuple[int | str, ...]


def check_spec(spec: Spec, allowlist: Allowlist) -> None:
    """Raises `Stall` if the spec asks for what is not allowed, or for what its runtime cannot honour."""
    # The API server refuses these too, but its CRD may be of another release.
    unmet = refusals(spec)
    if unmet:
        raise Stall("RuntimeRefuses", ". ".join(unmet[:_SHOWN_PROBLEMS]))

    check = partial(_check, allowlist)
    cache = spec.model_cache
    if cache and cache.host_path:
        check("HostPathNotAllowed", HostPath, "modelCache.hostPath", cache.host_path)
    if cache and cache.claim_name:
        check("ClaimNotAllowed", ClaimName, "modelCache.claimName", cache.claim_name)
    if spec.learning and spec.learning.store.claim_name:
        check("ClaimNotAllowed", StoreClaimName, "draft.learning.store.claimName", spec.learning.store.claim_name)
    for kind, path, owner in (
        (PodTemplate, "podTemplate", spec),
        (PodTemplate, "draft.pool.podTemplate", spec.pool),
        (PodTemplate, "draft.learning.podTemplate", spec.learning),
        (GatewayPodTemplate, "gateway.podTemplate", spec.gateway),
    ):
        if owner and owner.pod_template:
            check("PodTemplateNotAllowed", kind, path, without_nulls(owner.pod_template))


def check_endpoint_template(template: dict[str, Any] | None, allowlist: Allowlist) -> None:
    """Raises `Stall` if a SpeculativeEndpoint's `podTemplate` asks for more than a gateway's may."""
    _check(allowlist, "PodTemplateNotAllowed", GatewayPodTemplate, "podTemplate", without_nulls(template or {}))


def _check(allowlist: Allowlist, reason: str, kind: Any, path: str, value: object) -> None:
    try:
        _ADAPTERS[kind].validate_python(value, context=allowlist)
    except ValidationError as error:
        raise Stall(reason, _summary(kind, path, value, error)) from None


def _summary(kind: Any, root: str, document: object, error: ValidationError) -> str:
    """The first few problems, in the order in which the document has them."""
    problems = sorted(error.errors(), key=lambda problem: _position(document, problem["loc"]))
    shown = [_describe(kind, root, problem)[:_PROBLEM_CHARS] for problem in problems[:_SHOWN_PROBLEMS]]
    if len(problems) > _SHOWN_PROBLEMS:
        shown.append(f"and {len(problems) - _SHOWN_PROBLEMS} more")
    return ". ".join(shown)


def _position(value: Any, location: _Location) -> list[int]:
    """The index of each step on the way to a value. A map's key has the same position as its value."""
    position = []
    for step in location:
        if isinstance(value, dict) and step in value:
            position.append(list(value).index(step))
        elif isinstance(step, int):
            position.append(step)
        else:
            break
        value = value[step]
    return position


def _describe(kind: Any, root: str, problem: ErrorDetails) -> str:
    location = problem["loc"]
    if problem["type"] == "extra_forbidden":
        remedy = _REMEDIES.get(str(location[-1])) if kind is PodTemplate else None
        remedy = remedy or f"allowed here: {', '.join(_fields_at(kind, location[:-1]))}"
        return f"{_path(root, location)} may not be set; {remedy}"
    if problem["type"] == CONFLICT:
        return _path(root, location) + problem["msg"]
    if problem["type"] == "value_error" and location[-1:] == ("[key]",):  # pydantic's mark for the key of a map
        location = location[:-2]
    complaint = _TYPE_COMPLAINTS.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
    return f"{_path(root, location)}: {json.dumps(problem['input'], ensure_ascii=False):.120} {complaint}"


def _path(root: str, location: _Location) -> str:
    return root + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)


def _fields_at(kind: Any, location: _Location) -> dict[str, Any]:
    """The type of each field that a template of this kind may have at this place, by its name in YAML."""
    model = kind
    if location:
        *before, name = (step for step in location if isinstance(step, str))
        model = _fields_at(kind, tuple(before))[name]
    while get_args(model):  # unwraps `| None`, `Annotated` and `list`
        model = get_args(model)[0]
    return {str(field.alias): field.annotation for field in model.model_fields.values()}

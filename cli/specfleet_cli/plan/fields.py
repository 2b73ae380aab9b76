"""Validates a spec as the API server would.

The resource's pydantic models leave unknown fields and CEL rules to the API server, so those are checked here.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import ValidationError

from specfleet_api.fields import Model
from specfleet_api.resource import (
    Adapter,
    Autoscaling,
    Draft,
    KvCache,
    KvEviction,
    LearningStore,
    ModelCache,
    Resources,
    Rollout,
    Spec,
    Speculation,
    Target,
)
from specfleet_api.settings import KvDtype
from specfleet_api.validation import ADAPTER_NAME_MESSAGE, ADAPTER_RANK_MESSAGE
from specfleet_api.vllm_rules import refusals
from specfleet_cli.plan.errors import PlanError
from specfleet_cli.plan.size_rules import broken_memory_rules, broken_resources_rules
from specfleet_operator.render.merge import without_nulls
from specfleet_store.weights.url import url_problem

_EXAMPLES = {
    "size": "2Gi or 2G",
    "kvSize": "2Gi or 2G",
    "timeToFirstToken": "150ms",
    "timePerOutputToken": "20ms",
    "scaleDownDelay": "1m30s",
    "drainTimeout": "1m30s",
    "unrouteDelay": "1m30s",
    "holdTimeout": "1m30s",
    "unloadAfter": "1m30s",
    "retention": "168h or 30m",
    "maxSize": "2Gi or 2G",
    "name": "sql or team/sql-v2",
    "url": "s3://bucket/prefix",
}
"""A valid value for each field that has a pattern, which an error shows in place of the regular expression."""


def checked_spec(data: Any) -> Spec:
    """Parses a spec. Raises `PlanError` for unknown fields, or else for wrong values, or else for broken rules."""
    if not isinstance(data, dict):
        raise PlanError("spec is required, with at least target.model")
    unknown_fields = list(_unknown_fields(Spec, data, "spec."))
    if unknown_fields:
        raise PlanError("; ".join(unknown_fields))
    try:
        spec = Spec.model_validate_json(json.dumps(without_nulls(data), default=str), strict=True)
    except ValidationError as error:
        raise PlanError("; ".join(dict.fromkeys(map(_explain, error.errors())))) from error
    broken_rules = list(_broken_rules(spec, "spec"))
    if broken_rules:
        raise PlanError("; ".join(broken_rules))
    return spec


def explain_unknown_field(prefix: str, key: str, known: Collection[str]) -> str:
    """Words the error for an unknown field, with a suggestion.

    It prefers a close spelling among the `known` siblings, then such a field elsewhere, then a more distant sibling.
    """
    here = {name.lower(): [prefix + name] for name in known}
    anywhere: dict[str, list[str]] = {}
    for path in _paths(Spec, "spec."):
        anywhere.setdefault(path.rpartition(".")[2].lower(), []).append(path)
    for names, cutoff in ((here, 0.75), (anywhere, 0.85), (here, 0.6)):
        nearest = get_close_matches(key.lower(), names, n=1, cutoff=cutoff)
        if nearest:
            return f"{prefix}{key} is not a field (did you mean {' or '.join(names[nearest[0]])}?)"
    return f"{prefix}{key} is not a field (those here are {', '.join(known)})"


def _children(model: type[Model]) -> dict[str, type[Model] | None]:
    """Each field by its name in a manifest, with its model if it has fields of its own."""
    children = {}
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        children[field.alias or name] = next((k for k in kinds if isinstance(k, type) and issubclass(k, Model)), None)
    return children


def _paths(model: type[Model], prefix: str) -> Iterator[str]:
    """Yields the dotted path of every field under a model."""
    for name, child in _children(model).items():
        yield prefix + name
        if child:
            yield from _paths(child, f"{prefix}{name}.")


def _unknown_fields(model: type[Model], data: dict[Any, Any], prefix: str) -> Iterator[str]:
    children = _children(model)
    for key, value in data.items():
        child = children.get(key)
        if key not in children:
            yield explain_unknown_field(prefix, str(key), children)
        elif child and isinstance(value, dict):
            yield from _unknown_fields(child, value, f"{prefix}{key}.")
        elif (model, key) == (Target, "adapters") and isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, dict):
                    yield from _unknown_fields(Adapter, item, f"{prefix}{key}.{index}.")


def _explain(error: Mapping[str, Any]) -> str:
    """Words one of pydantic's errors in the manifest's terms."""
    *parents, last = ("spec", *map(str, error["loc"]))
    if last in ("int", "str"):  # a quantity is `int | str`, and pydantic reports an error for each
        return f"{'.'.join(parents)} must be a whole number or a string such as 500m or 8Gi, not {error['input']!r:.60}"
    path = ".".join([*parents, last])
    if error["type"] == "missing":
        return f"{path} is required"
    if last in _EXAMPLES:
        return f"{path} must be written like {_EXAMPLES[last]}, not {error['input']!r:.60}"
    return f"{path} is {error['input']!r:.60}: {error['msg'].replace('Input', 'it', 1)}"


def _broken_rules(part: Model, path: str) -> Iterator[str]:
    """Yields the CRD's own message for each CEL rule that is broken here or below."""
    if not _satisfies_cel_rule(part):
        extra: Any = part.model_config["json_schema_extra"]
        yield f"{path}: {extra['x-kubernetes-validations'][0]['message']}"
    if isinstance(part, Resources):
        yield from (f"{path}: {message}" for message in broken_resources_rules(part))
    if isinstance(part, Target):
        yield from (f"{path}: {message}" for message in _broken_adapter_rules(part))
    if isinstance(part, Spec):
        yield from (f"{path}: {message}" for message in (*broken_memory_rules(part), *refusals(part)))
    if isinstance(part, Target | Draft):
        yield from (f"{path}: {message}" for message in _broken_url_rules(part))
    for name, field in type(part).model_fields.items():
        child = getattr(part, name)
        if isinstance(child, Model):
            yield from _broken_rules(child, f"{path}.{field.alias}")


def _broken_url_rules(part: Target | Draft) -> Iterator[str]:
    adapters = part.adapters if isinstance(part, Target) else None
    named: list[Target | Draft | Adapter] = [part, *(adapters or ())]
    return filter(None, (url_problem(each.model, each.revision) for each in named))


def _broken_adapter_rules(target: Target) -> Iterator[str]:
    names = [adapter.name for adapter in target.adapters or ()]
    if len(set(names)) < len(names):
        yield "two adapters have the same name"
    if target.model in names or target.name in names:
        yield ADAPTER_NAME_MESSAGE
    if target.max_adapter_rank and not target.slots:
        yield ADAPTER_RANK_MESSAGE


def _satisfies_cel_rule(part: Model) -> bool:
    """Evaluates in Python the first CEL rule of this part of the CRD."""
    match part:
        case Spec():
            return not part.autoscaling or part.autoscaling.min_replicas > 0 or part.gateway is not None
        case Autoscaling():
            return part.min_replicas <= part.max_replicas
        case Rollout():
            return part.max_surge + part.max_unavailable > 0
        case ModelCache():
            return (part.claim_name is None) != (part.host_path is None)
        case LearningStore():
            return (part.claim_name is None) != (part.url is None)
        case Draft():
            return not (part.pool and part.learning)
        case Target():
            return part.ranks % part.nodes == 0
        case Speculation():
            return part.k <= part.max_k
        case KvCache():
            return not part.full_precision_layers or part.dtype != KvDtype.AUTO
        case KvEviction():
            return (part.budget is None) != (part.ratio is None)
        case Resources():
            return {*(part.requests or ()), *(part.limits or ())} <= {"cpu", "memory", "ephemeral-storage"}
    return True

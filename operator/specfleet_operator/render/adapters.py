"""Tells new pods and gateways of the LoRA adapters, outside any pod template, so that a change restarts nothing."""

from specfleet_api.adapters import ADAPTERS_ENV, from_json, to_json
from specfleet_api.kube.labels import ADAPTERS_ANNOTATION
from specfleet_api.resource import Spec
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.adapters import config_key
from specfleet_operator.policy.state import AdapterPlan
from specfleet_operator.render.parts import config_variable


def adapter_variables(name: str, spec: Spec) -> list[Manifest]:
    if not spec.target.slots:
        return []
    return [config_variable(name, ADAPTERS_ENV, config_key(spec), optional=True)]


def adapter_config(spec: Spec, plan: AdapterPlan, observed: Observation) -> dict[str, str]:
    """The ConfigMap's entries. An earlier target keeps its list while a pod that may restart has that target."""
    live = observed.children.get("ConfigMap", {}).get("data", {})
    in_use = {pod.adapters_key for pod in (*observed.pods, *observed.trial_pods)}
    earlier = {key: _requiring(text, plan) for key, text in live.items() if key in in_use and key != plan.key}
    return earlier | {plan.key: to_json(plan.at_start, plan.required)} if spec.target.slots else earlier


def _requiring(text: str, plan: AdapterPlan) -> str:
    """An earlier target's list, which holds up a start only for the adapters that the spec has and a pod serves."""
    try:
        return to_json(from_json(text), plan.required)
    except ValueError:  # Someone has edited it. The pod that reads it says what is wrong.
        return text


def adapter_annotations(plan: AdapterPlan) -> dict[str, str]:
    """For the engines' Deployment."""
    return {ADAPTERS_ANNOTATION: " ".join(choice.name for choice in plan.wanted)} if plan.wanted else {}

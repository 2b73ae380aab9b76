"""The pure parts of a pass over a SpeculativeEndpoint."""

from specfleet_api.endpoint_resource import SpeculativeEndpoint
from specfleet_api.resource import RuntimeName, Spec
from specfleet_operator.observe.endpoint_snapshot import Children, EndpointObservation, Member, MemberFleet
from specfleet_operator.render.endpoint import config_secret, endpoint_rights, endpoint_workload
from specfleet_operator.render.endpoint_config import build_config


def endpoint(**spec):
    metadata = {"name": "llm", "namespace": "team", "uid": "uid", "generation": 1}
    return SpeculativeEndpoint.model_validate({"metadata": metadata, "spec": {"selector": {}} | spec})


def tenants(*names):
    return [{"name": name, "apiKeySecret": f"{name}-key"} for name in names]


def key_secrets(**keys):
    """The data of the Secrets of `tenants`."""
    return {f"{name}-key": {"SPECFLEET_API_KEY": key} for name, key in keys.items()}


def member(name="chat", model="org/big", adapters=(), old_pods=(), **fields):
    target = {"model": model, "adapters": [{"name": each, "model": "org/lora"} for each in adapters]}
    spec = Spec.model_validate({"target": target} | fields)
    return Member(name, spec, MemberFleet(RuntimeName.SPECFLEET, f"token-of-{name}", old_pods, spec))


def observation(after=None, **seen):
    """`after` is the config that the pass before has written."""
    written = {"endpoint/Secret": config_secret(endpoint().metadata, after)} if after else {}
    return EndpointObservation(**{"members": (member(),), "config": Children(written)} | seen)


def built(resource, observed):
    return build_config(resource.spec, resource.spec.spillover or (), observed)


def rendered_endpoint(observed=None, image="engine:1", **spec):
    """The children beside the Secret, by kind."""
    resource = endpoint(**spec)
    observed = observed or observation()
    rights = endpoint_rights(resource, built(resource, observed).config, observed)
    return {child["kind"]: child for child in (*rights, *endpoint_workload(resource, image, observed))}

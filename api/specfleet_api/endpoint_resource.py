"""The SpeculativeEndpoint resource. Its CRD and reference page are generated from these models, as in `resource.py`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from specfleet_api.certificates import AUTHORITY_KEY, CERTIFICATE_KEY, PRIVATE_KEY_KEY
from specfleet_api.fields import Model, ObjectName, cel_rule
from specfleet_api.resource import REPLICA_LIMIT, Gateway, Metadata, Resources, Rollout
from specfleet_api.settings import API_KEY_ENV
from specfleet_api.status import BaseStatus, Condition
from specfleet_api.validation import Explained

ENDPOINT_KIND = "SpeculativeEndpoint"
ENDPOINT_PLURAL = "speculativeendpoints"
PREVIOUS_API_KEY = f"{API_KEY_ENV}_PREVIOUS"
"""The key, in a tenant's Secret, of a second API key, which lets the old and the new overlap."""
MAX_TENANTS = 256

_WORD = r"[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = rf"^([a-z0-9]([-.a-z0-9]*[a-z0-9])?/)?{_WORD}$"
_PORT = r"([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"

LabelKey = Annotated[
    str,
    Field(max_length=317, pattern=_LABEL_KEY),
    Explained("write a label's key, such as team or example.com/team"),
]
LabelValue = Annotated[str, Field(max_length=63, pattern=f"^({_WORD})?$")]
TenantName = Annotated[
    str,
    Field(max_length=63, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"),
    Explained("write a name of lower-case letters, digits and '-'"),
]
SpilloverUrl = Annotated[
    str,
    Field(max_length=300, pattern=rf"^https?://([A-Za-z0-9][-.A-Za-z0-9]*|\[[0-9A-Fa-f:.]+\])(:{_PORT})?/?$"),
    Explained("write an address with no user, path or /v1, such as https://llm.eu.example.com"),
]


def _keyed_by(field: str) -> dict[str, Any]:
    """Makes the API server refuse two entries of a list that agree in this field."""
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [field]}


def _as_in(model: type[Model], name: str) -> Any:
    """A field with the default, rules and description that it has in a SpeculativeDeployment."""
    return model.model_fields[name]


class LabelRequirement(Model):
    model_config = cel_rule(
        "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
        "In and NotIn need values, and Exists and DoesNotExist take none",
    )

    key: LabelKey = Field(description="The label.")
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"] = Field(description="How it must relate to values.")
    values: list[LabelValue] | None = Field(default=None, max_length=64, description="For In and NotIn.")


class Selector(Model):
    match_labels: dict[str, LabelValue] | None = Field(
        default=None, max_length=32, description="Labels that a member must have."
    )
    match_expressions: list[LabelRequirement] | None = Field(
        default=None, max_length=32, description="Further requirements, which must all hold."
    )


class Tenant(Model):
    name: TenantName = Field(description="Its name in metrics and logs. It is also its cache scope.")
    api_key_secret: ObjectName = Field(
        description=f"A Secret in this namespace whose key {API_KEY_ENV} holds the tenant's API key."
        f" While keys rotate, {PREVIOUS_API_KEY} may hold a second."
    )
    priority: int = Field(default=0, ge=-1_000_000, le=1_000_000, description="Lower goes first.")
    tokens_per_minute: int | None = Field(
        default=None,
        ge=1,
        le=10**12,
        description="Its prompt and reply tokens, over all of the endpoint's pods. Beyond them it gets 429.",
    )


class Spillover(Model):
    url: SpilloverUrl = Field(description="Another endpoint. The operator's allow-list must name its host.")
    api_key_secret: ObjectName | None = Field(
        default=None,
        description=f"A Secret in this namespace whose key {API_KEY_ENV} holds the key to send there."
        f" Its {AUTHORITY_KEY}, if any, is the authority to trust in place of the system's.",
    )


class EndpointSpec(Model):
    # The API server drops a `tenants:` whose last entry has been deleted, so revoking a key would open the endpoint.
    model_config = cel_rule(
        "has(self.tenants) || !has(oldSelf.tenants)",
        "without tenants anyone may call; write tenants: [] to let nobody in, or make the endpoint anew to open it",
    )

    selector: Selector = Field(
        description="The SpeculativeDeployments of this namespace to front. {} is all of them.",
        # Server-side apply replaces it whole. Were it merged, a change to {} would leave null, which is refused.
        json_schema_extra={"x-kubernetes-map-type": "atomic"},
    )
    tenants: list[Tenant] | None = Field(
        default=None,
        max_length=MAX_TENANTS,
        description="Who may send requests. Without the field anyone may, and with [] nobody. It cannot be removed.",
        json_schema_extra=_keyed_by("name")
        | {
            "x-kubernetes-validations": [
                {
                    # A longer list could pass the API server's limit on a rule's cost. The status reports it then.
                    "rule": "size(self) > 128"
                    " || self.all(one, self.exists_one(other, other.apiKeySecret == one.apiKeySecret))",
                    "message": "each tenant needs an apiKeySecret of its own",
                }
            ]
        },
    )
    tls_secret: ObjectName | None = Field(
        default=None,
        description=f"A Secret in this namespace with {CERTIFICATE_KEY} and {PRIVATE_KEY_KEY}. With it, the port"
        " serves only HTTPS.",
    )
    spillover: list[Spillover] | None = Field(
        default=None,
        max_length=8,
        description="Where a request that has not begun goes while its fleet is full or down, in this order.",
        json_schema_extra=_keyed_by("url"),
    )
    replicas: int = Field(
        default=2, ge=1, le=REPLICA_LIMIT, description="The endpoint's pods, which kubectl scale and an HPA set."
    )
    max_streams: int = _as_in(Gateway, "max_streams")
    max_held: int = _as_in(Gateway, "max_held")
    hold_timeout: str = _as_in(Gateway, "hold_timeout")
    unroute_delay: str = _as_in(Rollout, "unroute_delay")
    drain_timeout: str = _as_in(Rollout, "drain_timeout")
    resources: Resources | None = Field(default=None, description="Each pod's CPU and memory.")
    pod_template: dict[str, Any] | None = Field(
        default=None, description="Merged over the pod: labels, annotations, placement and pull secrets."
    )

    @property
    def rollout(self) -> Rollout:
        return Rollout(unroute_delay=self.unroute_delay, drain_timeout=self.drain_timeout)


class EndpointStatus(BaseStatus):
    conditions: list[Condition] = Field(
        default_factory=list,
        description="Ready, Reconciling, Stalled and Degraded.",
        json_schema_extra=_keyed_by("type"),
    )
    url: str | None = Field(default=None, description="The Service's address inside the cluster.")
    deployments: list[str] | None = Field(default=None, description="The members: the deployments that it fronts.")
    models: list[str] | None = Field(default=None, description="What a request may give as its model.")
    replicas: int | None = Field(default=None, description="Pods that exist and are not stopping.")
    ready_replicas: int | None = Field(default=None, description="Pods that can serve.")
    selector: str | None = Field(default=None, description="The label selector of those pods.")


class SpeculativeEndpoint(Model):
    """One address for several deployments and their adapters, with tenants, TLS and spillover."""

    metadata: Metadata
    spec: EndpointSpec = Field(description="What to front, and for whom. The operator never writes it.")
    status: EndpointStatus = Field(default=EndpointStatus(), description="What the operator sees.")

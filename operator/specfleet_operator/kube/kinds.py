"""The kinds of resource that the operator reconciles, as the parts that serve all of them need to know them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from specfleet_api.endpoint_resource import ENDPOINT_KIND, EndpointStatus, SpeculativeEndpoint
from specfleet_api.resource import KIND, SpeculativeDeployment
from specfleet_api.status import BaseStatus, Status

Readable = TypeVar("Readable", bound=SpeculativeDeployment | SpeculativeEndpoint)


@dataclass(frozen=True)
class Kind(Generic[Readable]):
    name: str
    model: type[Readable]
    status_model: type[BaseStatus]
    urgent_fields: Callable[[Any], object]
    """The part of a status that must be stored at once."""


def _urgent_deployment_fields(status: Status) -> object:
    """The rest is measurements and timers, whose loss only delays a decision."""
    return (
        status.observed_generation,
        [(condition.type, condition.status, condition.reason) for condition in status.conditions],
        (status.replicas, status.ready_replicas, status.url, status.image),
        status.speculation and status.speculation.k,
        status.learning and (status.learning.phase, status.learning.version),
        status.decisions,
    )


DEPLOYMENTS = Kind(KIND, SpeculativeDeployment, Status, _urgent_deployment_fields)
ENDPOINTS = Kind(ENDPOINT_KIND, SpeculativeEndpoint, EndpointStatus, lambda status: status)

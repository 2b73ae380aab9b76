"""What one pass has seen of a SpeculativeEndpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from specfleet_api.resource import RuntimeName, Spec
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.observe.snapshot import Pod
from specfleet_operator.runtimes.reading import GatewayReading


@dataclass(frozen=True)
class MemberFleet:
    """What a deployment's own pass has seen of its pods, as far as an endpoint needs it."""

    runtime: RuntimeName
    """As the gateway's `--runtime`."""
    gateway_token: str = field(repr=False)
    old_pods: tuple[str, ...] = ()
    """The ready pods that cannot keep tenants apart."""
    spec: Spec | None = None
    """The spec in force, which is not the resource's while a new revision is on trial or has failed."""


@dataclass(frozen=True)
class Member:
    """A deployment that the selector matches."""

    name: str
    spec: Spec | None
    """None if this operator cannot read it."""
    fleet: MemberFleet | None = None
    """None until a pass of this operator has seen its control token."""


@dataclass(frozen=True)
class EndpointReading:
    """One scrape of one of the endpoint's pods."""

    config_digest: str | None = None
    certificate_digest: str | None = None
    certificate_problem: str = ""
    """Why it does not serve with that certificate."""
    traffic: Mapping[str, GatewayReading] = field(default_factory=dict)
    """By member."""


@dataclass(frozen=True)
class Children:
    """The objects that have the name of an endpoint's children."""

    children: Mapping[str, Manifest] = field(default_factory=dict)
    """Those that it owns, by `child_key`."""
    foreign: tuple[str, ...] = ()

    def made_before(self, key: str) -> bool:
        """An endpoint keeps no list of its children, since it records no repairs."""
        return False


@dataclass(frozen=True)
class EndpointObservation:
    """The config's Secret is apart from the other children, since it is applied whatever becomes of them."""

    config: Children = Children()
    workload: Children = Children()
    members: tuple[Member, ...] = ()
    secrets: Mapping[str, Mapping[str, bytes] | None] = field(default_factory=dict, repr=False)
    """The data of each Secret that the spec names. None if it does not exist, or may not be read."""
    pods: tuple[Pod, ...] = ()
    stopping_pods: tuple[Pod, ...] = ()
    readings: Mapping[str, EndpointReading | None] = field(default_factory=dict)
    """By the uid of each pod that may have clients. None if it could not be scraped."""
    other_pdb: bool = False
    """Whether somebody else's PodDisruptionBudget covers the pods."""
    pull_secrets: tuple[str, ...] = ()
    """Those of the namespace's default ServiceAccount."""

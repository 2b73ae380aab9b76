"""What the operator asks of a runtime, which is the inference server in the engines' pods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from specfleet_api.adapters import AdapterChoice
from specfleet_api.policy import Policy
from specfleet_api.resource import Spec
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.runtimes.reading import Reading

CPU_KV_SIZE = "2Gi"
"""The KV pool of each process on a CPU, unless the spec sets one."""


class Capability(Enum):
    """What only some runtimes can do. The policy asks for one of these, and never for a runtime's name."""

    SWAP_DRAFT = auto()
    """Takes another draft, or a pool of draft workers, while it serves."""
    FALLBACK_FREES_KV = auto()
    """Gives the draft's KV to requests at K = 0, and reserves less for drafts at a lower K."""
    UNLOAD_DRAFT = auto()
    """Gives the draft's memory back only in pods that start without it."""
    DENSE_TRIALS = auto()
    """Tries a poor draft often enough to be judged on a full sample."""
    FREE_DEPTH = auto()
    """Spends no time or KV on draft levels that do not pay, so a lower K never makes it faster."""
    QUANTISES_DRAFT = auto()
    """May round a draft whose quantization is auto."""
    GRPC = auto()
    """Serves the gRPC API."""


@dataclass(frozen=True)
class Overhead:
    """What a pod needs beyond its ranks and models."""

    cores: int = 0
    memory_bytes: int = 0
    disk_bytes: int = 0


class Control(Protocol):
    """The ways to call a pod with its control token. Each call returns None, or what went wrong."""

    async def set_policy(self, ip: str, token: str, policy: Policy) -> str | None:
        """Calls the gRPC service `Control`."""

    async def set_adapters(self, ip: str, token: str, adapters: Sequence[AdapterChoice]) -> str | None:
        """Likewise."""

    async def put(self, ip: str, token: str, path: str, body: str) -> str | None:
        """Sends JSON to the HTTP port."""


class Runtime(Protocol):
    """Builds the container, reads the metrics, sends the policy, and lists what it can do.

    A change to what it builds for an unchanged spec needs a new `LAYOUT`; see `render/layout.py`.
    """

    capabilities: frozenset[Capability]
    image_runs_as_root: bool
    """Whether a pod must name its user."""

    def files(self) -> Mapping[str, str]:
        """The text of each file that its image lacks, by its path under `PLUGIN_FOLDER`. A .zip is in Base64."""

    def settings(self, spec: Spec) -> object:
        """What it takes from the spec at start, as JSON. A change replaces the pods, so no release may make one."""

    def container(self, name: str, spec: Spec, *, with_draft: bool, store_args: Sequence[str] = ()) -> Manifest:
        """The command, arguments, ports and probes for the resource `name`.

        `with_draft` is false only under `Capability.UNLOAD_DRAFT`. `store_args` are the flags for a
        learning store, which all runtimes share.
        """

    def variables(self, spec: Spec, resources: Manifest) -> list[Manifest]:
        """The variables that only this runtime reads, for a container with these resources."""

    def overhead(self, spec: Spec) -> Overhead:
        """What the default requests must add."""

    def workers(self, leader: Manifest, leader_ip: str) -> Manifest:
        """An overlay for a StatefulSet's spec, which turns copies of the container `leader` into its workers."""

    def parse(self, page: str) -> Reading:
        """Reads a pod's `/metrics`, with its counters as totals. Raises ValueError if the page cannot be read."""

    async def send_policy(self, control: Control, ip: str, token: str, policy: Policy) -> str | None:
        """Returns None, or why the pod did not take the policy."""

    async def send_adapters(
        self, control: Control, ip: str, token: str, adapters: Sequence[AdapterChoice]
    ) -> str | None:
        """Names all the LoRA adapters that the pod is to serve. Returns None, or why it did not take the list."""

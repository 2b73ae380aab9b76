"""The bundled engine as a runtime."""

import math
from collections.abc import Mapping, Sequence

from specfleet_api.adapters import AdapterChoice
from specfleet_api.policy import K_LIMIT, Policy
from specfleet_api.resource import Draft, Spec
from specfleet_api.settings import CONTROL_PORT, CPU_REQUEST_ENV, GRPC_PORT, HTTP_PORT, Device, EngineSettings
from specfleet_operator.kube.containers import container_ports, literal_variables, probes
from specfleet_operator.kube.manifests import Manifest, escape_variables, parse_quantity
from specfleet_operator.runtimes.base import Capability, Control, Overhead
from specfleet_operator.runtimes.pages import parse_specfleet
from specfleet_operator.runtimes.reading import Reading

LISTEN_ARGS = ("--host=0.0.0.0", f"--port={HTTP_PORT}", f"--grpc-port={GRPC_PORT}")
"""The engine, the gateway and the draft worker all take these."""
DRAFT_VARIABLES = ("SPECFLEET_DRAFT_FLAG", "SPECFLEET_DRAFT_REVISION_FLAG", "SPECFLEET_DRAFT_QUANTIZATION_FLAG")
"""Each holds a whole flag, read from the ConfigMap, so that a new draft does not change the pod template."""
DRAFT_REFERENCES = tuple(f"$({name})" for name in DRAFT_VARIABLES)
"""The arguments that the kubelet replaces with those flags."""


class Specfleet:
    """Implements `Runtime`."""

    capabilities = frozenset(
        {
            Capability.SWAP_DRAFT,
            Capability.FALLBACK_FREES_KV,
            Capability.DENSE_TRIALS,
            Capability.FREE_DEPTH,
            Capability.QUANTISES_DRAFT,
            Capability.GRPC,
        }
    )
    image_runs_as_root = False

    def files(self) -> Mapping[str, str]:
        return {}

    def settings(self, spec: Spec) -> object:
        return [*(DRAFT_REFERENCES if spec.swappable else ()), *_start_settings(spec).to_args()]

    def container(self, name: str, spec: Spec, *, with_draft: bool, store_args: Sequence[str] = ()) -> Manifest:
        return {
            # With the flag, an engine whose key is missing or empty refuses to start, where it would serve everyone.
            "command": ["specfleet", "serve", *(["--require-api-key"] if spec.api_key_secret else [])],
            "args": [*store_args, *serve_args(name, _start_settings(spec), swappable_draft=spec.swappable is not None)],
            "ports": container_ports(http=HTTP_PORT, grpc=GRPC_PORT, control=CONTROL_PORT),
            **probes(),
        }

    def variables(self, spec: Spec, resources: Manifest) -> list[Manifest]:
        return literal_variables(thread_variables(resources))

    def overhead(self, spec: Spec) -> Overhead:
        return Overhead()

    def workers(self, leader: Manifest, leader_ip: str) -> Manifest:
        container = {"name": leader["name"], "args": [f"--leader={leader_ip}", *leader["args"]]}
        return {"template": {"spec": {"containers": [container]}}}

    def parse(self, page: str) -> Reading:
        return parse_specfleet(page)

    async def send_policy(self, control: Control, ip: str, token: str, policy: Policy) -> str | None:
        return await control.set_policy(ip, token, policy)

    async def send_adapters(
        self, control: Control, ip: str, token: str, adapters: Sequence[AdapterChoice]
    ) -> str | None:
        return await control.set_adapters(ip, token, adapters)


def serve_args(alias: str, settings: EngineSettings, swappable_draft: bool) -> list[str]:
    """The engine container's arguments. `alias` is a second name that requests may give for the model."""
    references = DRAFT_REFERENCES if swappable_draft else ()
    control = f"--control-port={CONTROL_PORT}"
    return [*LISTEN_ARGS, control, f"--alias={alias}", *references, *map(escape_variables, settings.to_args())]


def draft_flags(draft: Draft) -> tuple[str, str, str]:
    """The values of `DRAFT_VARIABLES`. An empty one would be an empty argument, so no revision repeats the model."""
    model = f"--draft={draft.model}"
    revision = f"--draft-revision={draft.revision}" if draft.revision else model
    return model, revision, f"--draft-quantization={draft.quantization}"


def thread_variables(resources: Manifest) -> dict[str, str]:
    """Tells a process its CPU request. It can read a limit from its cgroup, but not a request."""
    cores = math.ceil(parse_quantity(resources.get("requests", {}).get("cpu", 0)))
    return {CPU_REQUEST_ENV: str(cores)} if cores else {}


def _start_settings(spec: Spec) -> EngineSettings:
    """The settings in the pod template. They name the draft only if it is neither swappable nor in a pool."""
    return engine_settings(spec, None if spec.swappable or spec.pool else spec.draft)


def engine_settings(spec: Spec, draft: Draft | None) -> EngineSettings:
    """The settings of an engine that serves this spec with this draft."""
    offload = spec.kv_cache.host_offload
    eviction = spec.kv_cache.eviction
    return EngineSettings(
        model=spec.target.model,
        served_name=spec.target.served_name,
        revision=spec.target.revision,
        dtype=spec.target.dtype,
        quantization=spec.target.quantization,
        max_model_len=spec.target.max_model_len,
        draft=draft.model if draft else None,
        draft_revision=draft.revision if draft else None,
        draft_quantization=draft.quantization if draft else EngineSettings.draft_quantization,
        device=Device(spec.device),
        max_k=K_LIMIT,  # the operator holds K under maxK, so that changing maxK restarts nothing
        kv_size=spec.kv_cache.size,
        kv_dtype=spec.kv_cache.dtype,
        memory_fraction=spec.kv_cache.memory_fraction,
        max_sequences=spec.batching.max_sequences,
        max_tokens=spec.batching.max_tokens,
        full_precision_layers=",".join(map(str, spec.kv_cache.full_precision_layers or ())) or None,
        prefix_caching=spec.kv_cache.prefix_caching,
        host_offload=offload.size if offload else None,
        host_offload_dtype=offload.dtype if offload else EngineSettings.host_offload_dtype,
        eviction=eviction.policy if eviction else None,
        kv_budget=eviction.budget if eviction else None,
        kv_ratio=eviction.ratio if eviction else None,
        tensor_parallel=spec.target.tensor_parallel,
        nodes=spec.target.nodes,
        adapter_slots=spec.target.slots or None,
        max_adapter_rank=(spec.target.slots and spec.target.max_adapter_rank) or EngineSettings.max_adapter_rank,
    )

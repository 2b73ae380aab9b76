"""Stock vLLM as a runtime. Its container runs our plugin, `specfleet_vllm`, which takes the flags of `vllm serve`."""

import base64
import io
import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

from specfleet_api.adapters import DEFAULT_MAX_RANK, AdapterChoice, to_json
from specfleet_api.policy import Policy
from specfleet_api.resource import Spec
from specfleet_api.settings import HTTP_PORT
from specfleet_api.util.quantity import parse_bytes
from specfleet_operator.kube.containers import container_ports, field_variable, literal_variables, probes
from specfleet_operator.kube.manifests import Manifest, escape_variables, parse_quantity
from specfleet_operator.kube.names import PLUGIN_FOLDER
from specfleet_operator.runtimes.base import CPU_KV_SIZE, Capability, Control, Overhead
from specfleet_operator.runtimes.pages import parse_vllm
from specfleet_operator.runtimes.reading import Reading

PACKAGE = "specfleet_vllm"
_STORE_PACKAGE = "specfleet_store"
_ARCHIVE = "plugin.zip"
POLICY_PATH = "/specfleet/policy"
ADAPTERS_PATH = "/specfleet/adapters"

_GIB = 2**30
_FP8_WEIGHTS = "fp8_per_channel"
"""vLLM's name for rounding at load, with a scale for each output channel."""
_KV_DTYPES = {"auto": None, "fp8": "fp8", "int8": "int8_per_token_head", "fp4": "nvfp4"}
_LORA_RANKS = (8, 16, 32, 64, 128, 256)
"""vLLM takes only some values as its largest rank."""
_HOST_IP_ENV = "VLLM_HOST_IP"
_RANK_ENV = "SPECFLEET_NODE_RANK"
_LEADER_ARGS = ("--node-rank=0", f"--master-addr=$({_HOST_IP_ENV})")
_SERVER_ARGS = (
    "--host=0.0.0.0",
    f"--port={HTTP_PORT}",
    "--disable-access-log-for-endpoints=/health,/livez,/metrics,/v1/models",
    # With no list, vLLM fetches any URL that a client names, from inside the cluster. No host has this name.
    "--allowed-media-domains=none, so send media as a data: URL",
)
_GROUP_WAIT_S = 3600
"""How long the pods of a group wait for each other to start and load. They then restart, and keep their downloads."""
_NEVER = 2**31 - 1
_VARIABLES = {
    "PYTHONPATH": f"{PLUGIN_FOLDER}/{_ARCHIVE}",
    "PYTHONUNBUFFERED": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENGINE_READY_TIMEOUT_S": str(_NEVER // 1000),  # vLLM makes milliseconds of it
    # Longer than any load balancer's, which would otherwise send a request down a connection as it closes.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3660",
}
_ON_LOOPBACK = {_HOST_IP_ENV: "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
"""vLLM's processes trust whoever reaches their sockets, so those of a single pod stay inside it."""


class Vllm:
    """Implements `Runtime`."""

    capabilities = frozenset({Capability.UNLOAD_DRAFT})
    image_runs_as_root = True

    def files(self) -> Mapping[str, str]:
        return _plugin_files()

    def settings(self, spec: Spec) -> object:
        # The spec's own values, so that a release can turn them into other flags and restart no pod.
        taken = {"runtime", "target", "draft", "device", "kv_cache", "batching"}
        fixed = spec.model_copy(update={"target": spec.target.at_start})
        values = fixed.model_dump(mode="json", include=taken, exclude={"draft": {"learning"}}, exclude_defaults=True)
        return [values, _further_args(spec), spec.speculation.max_k if _speculates(spec) else 0]

    def container(self, name: str, spec: Spec, *, with_draft: bool, store_args: Sequence[str] = ()) -> Manifest:
        model = spec.target.model
        options = _options(spec)
        if with_draft and _speculates(spec):
            options["speculative-config"] = json.dumps(_speculative_config(spec))
        layers = spec.kv_cache.full_precision_layers
        args = [
            model,  # The gateway reads it here.
            *("--served-model-name", *dict.fromkeys([spec.target.name, name])),
            *_SERVER_ARGS,
            *(["--require-api-key"] if spec.api_key_secret else []),
            *(f"--{flag}={value}" for flag, value in options.items() if value is not None),
            *(["--kv-cache-dtype-skip-layers", *map(str, layers)] if layers else []),
            *([] if spec.kv_cache.prefix_caching else ["--no-enable-prefix-caching"]),
            *_lora_args(spec),
            *_further_args(spec),
            *store_args,
        ]
        checks = probes()
        checks["startupProbe"]["failureThreshold"] = _NEVER  # vLLM answers nothing until it has loaded
        return {
            "command": ["python3", "-m", PACKAGE],
            "args": [*map(escape_variables, args), *(_LEADER_ARGS if spec.target.nodes > 1 else ())],
            # Python looks for modules here first, so it must be a folder that nothing can write.
            "workingDir": PLUGIN_FOLDER,
            "ports": container_ports(http=HTTP_PORT),
            **checks,
        }

    def variables(self, spec: Spec, resources: Manifest) -> list[Manifest]:
        values = _VARIABLES | (_cpu_threads(spec, resources) if spec.device == "cpu" else {})
        if spec.target.nodes == 1:
            return literal_variables(values | _ON_LOOPBACK)
        return [*literal_variables(values), field_variable(_HOST_IP_ENV, "status.podIP")]

    def overhead(self, spec: Spec) -> Overhead:
        # The API server and the scheduler are processes of their own, and compiled graphs are cached on disk.
        return Overhead(cores=int(spec.device == "cuda"), memory_bytes=3 * _GIB, disk_bytes=3 * _GIB)

    def workers(self, leader: Manifest, leader_ip: str) -> Manifest:
        shared = [arg for arg in leader["args"] if arg not in _LEADER_ARGS]
        container = {
            "name": leader["name"],
            "args": [*shared, "--headless", f"--node-rank=$({_RANK_ENV})", f"--master-addr={leader_ip}"],
            "env": [field_variable(_RANK_ENV, "metadata.labels['apps.kubernetes.io/pod-index']")],
        }
        return {"ordinals": {"start": 1}, "template": {"spec": {"containers": [container]}}}

    def parse(self, page: str) -> Reading:
        return parse_vllm(page)

    async def send_policy(self, control: Control, ip: str, token: str, policy: Policy) -> str | None:
        return await control.put(ip, token, POLICY_PATH, policy.to_json())

    async def send_adapters(
        self, control: Control, ip: str, token: str, adapters: Sequence[AdapterChoice]
    ) -> str | None:
        return await control.put(ip, token, ADAPTERS_PATH, to_json(adapters))


@cache
def _plugin_files() -> dict[str, str]:
    """One archive, from which Python imports. As loose files, too few releases would fit in a ConfigMap."""
    packages = [Path(str(files(name))) for name in (PACKAGE, _STORE_PACKAGE)]
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for package in packages:
            for path in sorted(package.rglob("*.py")):
                entry = zipfile.ZipInfo(path.relative_to(package.parent).as_posix())  # with no time, for a fixed digest
                archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return {_ARCHIVE: base64.b64encode(content.getvalue()).decode()}


def _further_args(spec: Spec) -> list[str]:
    return (spec.vllm and spec.vllm.args) or []


def _lora_args(spec: Spec) -> list[str]:
    if not spec.target.slots:
        return []
    rank = next(each for each in _LORA_RANKS if each >= (spec.target.max_adapter_rank or DEFAULT_MAX_RANK))
    return ["--enable-lora", f"--max-loras={spec.target.slots}", f"--max-lora-rank={rank}"]


def _options(spec: Spec) -> dict[str, object]:
    """The value of each flag that a field sets. None leaves the flag out."""
    target = spec.target
    kv = spec.kv_cache
    on_cpu = spec.device == "cpu"
    # On a CPU, vLLM would take nearly all of the node's memory.
    kv_size = kv.size or (CPU_KV_SIZE if on_cpu else None)
    # That default pool may be too small for the model's limit, and -1 is the longest request that fits.
    default_len = -1 if on_cpu and not kv.size else None
    options: dict[str, object] = {
        "revision": target.revision,
        "max-model-len": target.max_model_len or default_len,
        "dtype": target.dtype,
        "quantization": _FP8_WEIGHTS if target.quantization == "fp8" else None,
        "tensor-parallel-size": target.tensor_parallel,
        "pipeline-parallel-size": target.pipeline_parallel,
        "kv-cache-memory-bytes": parse_bytes(kv_size) if kv_size else None,
        "gpu-memory-utilization": None if on_cpu else kv.memory_fraction,
        "kv-cache-dtype": _KV_DTYPES[kv.dtype],
        "kv-offloading-size": parse_bytes(kv.host_offload.size) / _GIB if kv.host_offload else None,
        "max-num-seqs": spec.batching.max_sequences,
        "max-num-batched-tokens": spec.batching.max_tokens,
        "otlp-traces-endpoint": spec.tracing.endpoint if spec.tracing else None,
    }
    group = {
        "distributed-executor-backend": "mp",
        "nnodes": target.nodes,
        "distributed-timeout-seconds": _GROUP_WAIT_S,
        "cpu-distributed-timeout-seconds": _GROUP_WAIT_S,
    }
    return options | group if target.nodes > 1 else options


def _speculates(spec: Spec) -> bool:
    """Without a draft or n-grams a pod is plain vLLM, which reserves nothing for drafts."""
    return spec.draft is not None or spec.speculation.lookup


def _speculative_config(spec: Spec) -> dict[str, object]:
    """It is the same in every mode, which the policy sets while the pod serves. The plugin finds a draft's method."""
    draft = spec.draft
    config: dict[str, object] = {"num_speculative_tokens": spec.speculation.max_k}
    if draft is None:
        return config | {"method": "ngram"}
    quantization = _FP8_WEIGHTS if draft.quantization == "fp8" else None
    given = {"model": draft.model, "revision": draft.revision, "quantization": quantization}
    return config | {key: value for key, value in given.items() if value}


def _cpu_threads(spec: Spec, resources: Manifest) -> dict[str, str]:
    """Shares the container's cores between its ranks. vLLM would pin a thread to every core of the node."""
    amounts = (parse_quantity(resources.get(side, {}).get("cpu", 0)) for side in ("limits", "requests"))
    cores = math.ceil(next(filter(None, amounts), 1))
    threads = max(1, cores // spec.target.ranks_per_pod)
    values = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
    if spec.target.tensor_parallel * spec.target.pipeline_parallel == 1:
        # vLLM would give a lone rank a process of its own, to pin its threads, and the engine would spin on its cores.
        values["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return values

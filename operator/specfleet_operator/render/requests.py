"""The requests that a pod gets for the resources which its spec leaves open.

The operator does not ask the hub, so it judges a model's size by the parameter count in its name. Kubernetes evicts
first the pods that use more than they request, so a rough request is far better than none.
"""

import math
import re

from specfleet_api.adapters import DEFAULT_MAX_RANK
from specfleet_api.resource import Draft, DraftPool, Spec
from specfleet_api.settings import Dtype
from specfleet_api.util.quantity import parse_bytes
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.runtimes.base import CPU_KV_SIZE
from specfleet_operator.runtimes.registry import RUNTIMES
from specfleet_store.weights.url import ANY_URL

GATEWAY_REQUESTS = {"cpu": "250m", "memory": "384Mi"}
SYNC_REQUESTS = {"cpu": "100m", "memory": "192Mi"}

_GIB = 2**30
_CORES_PER_RANK = 2
_GPU_RANK_BYTES = 6 * _GIB
"""The host memory of a process that drives a GPU: PyTorch, CUDA, and the weights on their way to the device."""
_CPU_RANK_BYTES = 1 * _GIB
"""The memory of a process on a CPU, less its weights and KV pool."""
_SCRATCH_BYTES = 1 * _GIB
"""The disk for logs and compiled kernels."""
_UNNAMED_TARGET_PARAMETERS = {"cuda": 4e9, "cpu": 1e9}
_UNNAMED_DRAFT_PARAMETERS = 1e9
_TRAINING_BYTES = 30
"""The peak memory of training, for each parameter: weights, gradients, Adam's moments and a checkpoint's copy."""
_CHECKPOINT_BYTES = 12
"""The disk for each parameter, since the draft and its checkpoint pass through it."""
_MOST_PARAMETERS = 2e12
_DRAFT_SHARE = 0.25
"""The room for a draft, as a share of the target's. It ignores the draft's name, since a new draft restarts no pod."""
_LORA_PARAMETERS = 32
"""An adapter of every matrix has about this * rank * sqrt(the model's parameters) parameters."""
_PARAMETERS = re.compile(r"(?<![a-z0-9.])(?:(\d{1,3})x)?(\d{1,4}(?:\.\d{1,3})?)([bm])(?![a-z0-9])")
"""As in `135M`, `1.7B` and `8x7B`."""
_FORMATS = (
    (re.compile(r"int8|fp8|8bit|w8a|q8_"), 1.1),
    (re.compile(r"awq|gptq|int4|fp4|4bit|w4a|q4_"), 0.7),
)
"""The bytes of a parameter, by the words that name a quantised format. Scales and embeddings add to the bits."""


def engine_requests(spec: Spec) -> dict[str, str]:
    target = spec.target
    ranks = target.ranks_per_pod
    overhead = RUNTIMES[spec.runtime].overhead(spec)
    parameters = _parameters(target.model, _UNNAMED_TARGET_PARAMETERS[spec.device])
    file_bytes = parameters * _parameter_bytes(target.model)
    own_draft = spec.draft if spec.pool is None else None
    draft_bytes = file_bytes * _DRAFT_SHARE if own_draft else 0

    offload = spec.kv_cache.host_offload
    memory_bytes: float = overhead.memory_bytes + (parse_bytes(offload.size) if offload else 0)
    # Like the draft's room, this ignores the list: it is for as many adapters as there are slots, at the largest rank.
    total_rank = target.slots * (target.max_adapter_rank or DEFAULT_MAX_RANK)
    adapter_bytes = _LORA_PARAMETERS * total_rank * math.sqrt(parameters) * _parameter_bytes("", target.dtype)
    memory_bytes += ranks * adapter_bytes
    if spec.device == "cuda":
        memory_bytes += ranks * _GPU_RANK_BYTES
    else:
        loaded_bytes = parameters * _parameter_bytes(f"{target.model} {target.quantization}", target.dtype)
        memory_bytes += (loaded_bytes + draft_bytes + adapter_bytes) / target.nodes
        memory_bytes += ranks * (_CPU_RANK_BYTES + parse_bytes(spec.kv_cache.size or CPU_KV_SIZE))
    download_bytes = file_bytes + draft_bytes if _downloads(spec, target.model) else 0
    disk_bytes = download_bytes + adapter_bytes + overhead.disk_bytes
    return _requests(ranks * _CORES_PER_RANK + overhead.cores, memory_bytes, disk_bytes)


def draft_worker_requests(spec: Spec, draft: Draft, pool: DraftPool) -> dict[str, str]:
    parameters = _parameters(draft.model, _UNNAMED_DRAFT_PARAMETERS)
    memory_bytes: float = _GPU_RANK_BYTES
    if (pool.device or spec.device) == "cpu":
        loaded_bytes = parameters * _parameter_bytes(f"{draft.model} {draft.quantization}", spec.target.dtype)
        memory_bytes = _CPU_RANK_BYTES + loaded_bytes + parse_bytes(pool.kv_size or CPU_KV_SIZE)
    download_bytes = parameters * _parameter_bytes(draft.model) if _downloads(spec, draft.model) else 0
    return _requests(_CORES_PER_RANK, memory_bytes, download_bytes)


def trainer_requests(spec: Spec, device: str) -> dict[str, str]:
    assert spec.draft
    target_parameters = _parameters(spec.target.model, _UNNAMED_TARGET_PARAMETERS[spec.device])
    parameters = _parameters(spec.draft.model, min(_UNNAMED_DRAFT_PARAMETERS, _DRAFT_SHARE * target_parameters))
    checkpoint_bytes = parameters * _CHECKPOINT_BYTES
    on_cpu_bytes = _CPU_RANK_BYTES + parameters * _TRAINING_BYTES
    memory_bytes = _GPU_RANK_BYTES + checkpoint_bytes if device == "cuda" else on_cpu_bytes
    return _requests(_CORES_PER_RANK, memory_bytes, checkpoint_bytes)


def with_default_requests(resources: Manifest, defaults: dict[str, str]) -> Manifest:
    """Fills in each resource that has neither a request nor a limit. Kubernetes takes a limit as the request."""
    open_requests = {name: amount for name, amount in defaults.items() if name not in resources.get("limits", {})}
    requests = open_requests | resources.get("requests", {})
    return resources | {"requests": requests} if requests else resources


def _parameters(model: str, unnamed: float) -> float:
    """The count in the model's name, or else `unnamed`."""
    found = _PARAMETERS.search(_without_host(model).lower())
    if not found:
        return unnamed
    experts = int(found[1] or 1)
    return min(_MOST_PARAMETERS, experts * float(found[2]) * {"b": 1e9, "m": 1e6}[found[3]])


def _without_host(model: str) -> str:
    """A URL's bucket or registry says nothing of the model's size."""
    return re.sub(rf"^{ANY_URL}[^/]*/", "", model)


def _parameter_bytes(description: str, dtype: Dtype = Dtype.AUTO) -> float:
    quantised = [size for words, size in _FORMATS if words.search(_without_host(description).lower())]
    return quantised[0] if quantised else 4 if dtype == Dtype.FLOAT32 else 2


def _downloads(spec: Spec, model: str) -> bool:
    """Whether the pod fetches this model onto its node's disk."""
    return spec.model_cache is None and not model.startswith("/")


def _requests(cores: int, memory_bytes: float, download_bytes: float) -> dict[str, str]:
    return {
        "cpu": str(cores),
        "memory": f"{math.ceil(memory_bytes / _GIB)}Gi",
        "ephemeral-storage": f"{math.ceil((_SCRATCH_BYTES + download_bytes) / _GIB)}Gi",
    }

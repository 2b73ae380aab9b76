"""The devices that a plan can be made for, and which of them a resource asks for."""

from dataclasses import dataclass, replace
from typing import Any

from specfleet_api.resource import GPU, Resources, Spec
from specfleet_api.util.quantity import parse_bytes
from specfleet_cli.plan.errors import PlanError

_PRODUCT_LABEL = f"{GPU}.product"


@dataclass(frozen=True)
class Hardware:
    """One GPU, at its peak rates; or the cores of one pod, at the rates that they reach."""

    name: str
    memory_bytes: int | None
    bandwidth_gb_s: float
    tflops: float
    """Dense, in 16 bits."""
    float32_tflops: float
    link_gb_s: float
    """To another rank, in one direction."""

    @property
    def is_gpu(self) -> bool:
        return self.name != CPU.name

    def tflops_for(self, value_bytes: int) -> float:
        return self.float32_tflops if value_bytes == 4 else self.tflops


CPU = Hardware("cpu", None, 29.4, 0.19, 0.19, 5)
"""As measured on two cores of an AMD Zen 3."""
_PCIE_GB_S, _NETWORK_GB_S = 32, 12.5
GPUS = {  # by the node's label. Memory is what nvidia-smi reports, which can be 6% under the nominal size
    "NVIDIA-L4": Hardware("L4", 23034 << 20, 300, 121, 30.3, _PCIE_GB_S),
    "NVIDIA-L40S": Hardware("L40S", 46068 << 20, 864, 362, 91.6, _PCIE_GB_S),
    "NVIDIA-A100-SXM4-40GB": Hardware("A100-40GB", 40960 << 20, 1555, 312, 19.5, 300),
    "NVIDIA-A100-SXM4-80GB": Hardware("A100-80GB", 81920 << 20, 2039, 312, 19.5, 300),
    "NVIDIA-H100-80GB-HBM3": Hardware("H100", 81559 << 20, 3350, 989, 66.9, 450),
    "NVIDIA-H200": Hardware("H200", 143771 << 20, 4800, 989, 66.9, 450),
    "NVIDIA-B200": Hardware("B200", 183359 << 20, 8000, 2250, 75, 900),
}
NAMES = ", ".join(gpu.name for gpu in GPUS.values())


@dataclass(frozen=True)
class Choice:
    """What the flags say. The figures are for the engines' device."""

    gpu: str | None = None
    draft_gpu: str | None = None
    memory_bytes: int | None = None
    bandwidth_gb_s: float | None = None
    tflops: float | None = None
    link_gb_s: float | None = None


def engine_hardware(spec: Spec, choice: Choice) -> Hardware:
    name = choice.gpu or _selected(spec.pod_template)
    if spec.device == "cpu":
        base = replace(CPU, memory_bytes=memory_limit(spec.resources))
    elif choice.memory_bytes and choice.bandwidth_gb_s and choice.tflops:
        base = _find(name) or Hardware(name or "GPU", None, 0, 0, 0, _PCIE_GB_S)
    else:
        base = _named(name, "--gpu, or describe it with --memory, --bandwidth and --tflops")
    link = min(base.link_gb_s, _NETWORK_GB_S) if spec.target.nodes > 1 else base.link_gb_s
    return Hardware(
        base.name,
        choice.memory_bytes or base.memory_bytes,
        choice.bandwidth_gb_s or base.bandwidth_gb_s,
        choice.tflops or base.tflops,
        choice.tflops or base.float32_tflops,
        choice.link_gb_s or link,
    )


def worker_hardware(spec: Spec, choice: Choice, engines: Hardware) -> Hardware:
    """Unless something sets them apart, a pool's workers run on what the engines run on."""
    assert spec.pool
    if (spec.pool.device or spec.device) == "cpu":
        return replace(CPU if engines.is_gpu else engines, memory_bytes=memory_limit(spec.pool.resources))
    name = choice.draft_gpu or _selected(spec.pool.pod_template)
    return engines if engines.is_gpu and not name else _named(name, "--draft-gpu")


def memory_limit(resources: Resources | None) -> int | None:
    if (limit := ((resources and resources.limits) or {}).get("memory")) is None:
        return None
    if str(limit).endswith("m"):
        raise PlanError(f"the memory limit {limit} is in thousandths of a byte; write {str(limit)[:-1]}Mi")
    try:
        return parse_bytes(str(limit)) or None  # to Kubernetes, 0 is no limit
    except ValueError as error:
        raise PlanError(f"the memory limit: {error}") from error


def _selected(template: dict[str, Any] | None) -> str | None:
    value: Any = template
    for key in ("spec", "nodeSelector", _PRODUCT_LABEL):
        value = value.get(key) if isinstance(value, dict) else None
    return str(value) if value else None


def _find(name: str | None) -> Hardware | None:
    return next((gpu for label, gpu in GPUS.items() if (name or "").upper() in (label, gpu.name)), None)


def _named(name: str | None, remedy: str) -> Hardware:
    if gpu := _find(name):
        return gpu
    cause = f"the GPU {name!r:.60} is not known" if name else "the device is cuda, and no GPU is named"
    raise PlanError(f"{cause}; name one of {NAMES} with {remedy}")

"""Picks the device and the back end."""

import logging
import os
from collections.abc import Callable
from importlib.util import find_spec

import torch

from specfleet_api.settings import Backend, Device, EngineSettings, StartupError
from specfleet_engine.kernels.cpu.backend import HEAD_MULTIPLE, WIDTH_MULTIPLE, CpuKernels
from specfleet_engine.kernels.cpu.library import usable_variants
from specfleet_engine.kernels.interface import Kernels
from specfleet_engine.kernels.quantised import GROUP
from specfleet_engine.kernels.reference import ReferenceKernels
from specfleet_engine.loader import gpu_driver
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.util import host

log = logging.getLogger(__name__)

_GPU_PASS_TOKENS = 2048
"""A larger pass runs no faster, and its graphs would take memory from the KV pool."""

MakeKernels = Callable[[EngineSettings, torch.device, list[ModelConfig]], Kernels]
"""Returns the back end that is to run these models."""


def choose_device(settings: EngineSettings, local_rank: int = 0) -> torch.device:
    """Returns the device to run on. The GPU of a `local_rank` above 0 becomes the calling thread's current one."""
    if settings.device == Device.CUDA and settings.backend == Backend.CPU:
        raise StartupError("the cpu back end cannot run on the device cuda")
    if settings.device == Device.CPU or settings.backend == Backend.CPU:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        check_cpu_may_serve(settings.device, gpu_driver.find_driver(), torch.version.cuda)
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if settings.local_ranks > gpus:
        raise StartupError(
            f"this machine's {settings.local_ranks} ranks need a GPU each, and PyTorch finds {gpus};"
            " lower --tensor-parallel, or add --nodes"
        )
    if local_rank:
        torch.cuda.set_device(local_rank)
    gpu_driver.check_architecture(
        torch.cuda.get_device_name(), torch.cuda.get_device_capability(), torch.cuda.get_arch_list()
    )
    return torch.device("cuda")


def check_cpu_may_serve(device: Device, driver: gpu_driver.Driver | None, built_for: str | None) -> None:
    """Refuses the CPU in place of a GPU that PyTorch cannot use, unless the device is `auto` and none was expected.

    `built_for` is PyTorch's version of CUDA. Whoever installs a build without CUDA has chosen the CPU.
    """
    if not driver:
        if device == Device.CUDA:
            raise StartupError("the device is cuda, but PyTorch finds no GPU; give it one, or set the device to cpu")
        return
    cause = gpu_driver.explain(driver, built_for)
    if built_for or device == Device.CUDA:
        raise StartupError(f"{cause}, or set the device to cpu")
    log.warning("Running on the CPU: %s.", cause)


def _warm_up_math_functions() -> None:
    """Calls each of MKL's vector functions once, on one value and so on one thread.

    MKL picks a function's code at its first call. If several threads make that call, one may get only four digits.
    """
    for dtype in (torch.float32, torch.float64):
        for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.log2, torch.sqrt):
            function(torch.ones(1, dtype=dtype))


def choose_kernels(settings: EngineSettings, device: torch.device, configs: list[ModelConfig]) -> Kernels:
    """Returns the back end for these models, and sets PyTorch's thread count to suit it.

    If the device's tuned back end cannot run them, `auto` falls back to the reference with a warning.
    """
    threads = settings.threads or max(1, host.cores() // settings.local_ranks)
    _warm_up_math_functions()
    torch.set_num_threads(threads)
    wanted = Backend(device.type) if settings.backend == Backend.AUTO else settings.backend
    if wanted == Backend.REFERENCE:
        return ReferenceKernels(device)
    obstacle = find_obstacle(wanted, device, configs)
    if obstacle:
        check_backend(settings, device, configs)  # Only `auto` may fall back.
        log.warning("Using the slow reference back end: %s.", obstacle)
        return ReferenceKernels(device)
    if wanted == Backend.CPU:
        # PyTorch only loads weights here, and its idle threads would spin against a replica on the same cores.
        torch.set_num_threads(1)
        return CpuKernels(usable_variants()[-1], threads)
    from specfleet_engine.kernels.cuda.backend import CudaKernels  # A CPU host need not have Triton.
    from specfleet_engine.kernels.cuda.device_info import DeviceInfo

    vocabulary = max(config.ranks * config.logits for config in configs)
    return CudaKernels(DeviceInfo.of(device), pass_tokens(settings, device), vocabulary, settings.max_sequences)


def check_backend(settings: EngineSettings, device: torch.device, configs: list[ModelConfig]) -> None:
    """Refuses a back end that the settings name, if it cannot run these models."""
    obstacle = find_obstacle(settings.backend, device, configs)
    if obstacle:
        raise StartupError(f"the {settings.backend} back end cannot run: {obstacle}")


def pass_tokens(settings: EngineSettings, device: torch.device) -> int:
    """Returns the most tokens in one forward pass."""
    if device.type == "cuda":
        return min(settings.max_tokens, max(_GPU_PASS_TOKENS, settings.max_sequences))
    return settings.max_tokens


def find_obstacle(backend: str, device: torch.device, configs: list[ModelConfig]) -> str | None:
    """Returns the reason why a back end cannot run these models, or None if it can."""
    if backend == Backend.CUDA:
        return _cuda_obstacle(device, configs)
    return _cpu_obstacle(configs) if backend == Backend.CPU else None


def _cpu_obstacle(configs: list[ModelConfig]) -> str | None:
    if not usable_variants():
        return "its C library was not built; install specfleet again with a C compiler at hand"
    for config in configs:
        widths = [config.hidden, config.intermediate, config.heads * config.head_dim]
        widths += [config.experts.intermediate] if config.experts else []
        if config.head_dim % HEAD_MULTIPLE or any(width % WIDTH_MULTIPLE for width in widths):
            return f"widths {tuple(widths)} must be multiples of {WIDTH_MULTIPLE}, and the head size of {HEAD_MULTIPLE}"
        for storage in config.storages:
            if storage.group and storage.group % GROUP:
                return (
                    f"quantised weights have a scale for every {storage.group} inputs,"
                    f" which must be a multiple of {GROUP}"
                )
    return None


def _cuda_obstacle(device: torch.device, configs: list[ModelConfig]) -> str | None:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "it needs a GPU, or TRITON_INTERPRET=1 for Triton's interpreter"
    if not find_spec("triton"):
        return "Triton is not installed; it comes with PyTorch's CUDA builds for Linux"
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
        return f"it needs an NVIDIA GPU of compute capability 8.0 or later, not {torch.cuda.get_device_name(device)}"
    from specfleet_engine.kernels.cuda.device_info import DeviceInfo

    try:
        DeviceInfo.of(device)
    except Exception as error:  # Triton builds its driver module on first use, which can fail in many ways.
        return f"Triton needs a C compiler, Python's headers and a writable cache folder ({error!s:.200})"
    for config in configs:
        if config.head_dim % 16 or config.head_dim > 256:
            return f"the head size is {config.head_dim}, and must be a multiple of 16 up to 256"
        if config.heads > 64 * config.kv_heads:
            return f"{config.heads // config.kv_heads} query heads share a KV head, and at most 64 may"
    return None

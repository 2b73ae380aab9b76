"""Picks the device and the back end."""

import logging

import torch

from specfleet_api.settings import Backend, Device, EngineSettings, StartupError
from specfleet_engine import host
from specfleet_engine.kernels.cpu.backend import HEAD_MULTIPLE, WIDTH_MULTIPLE, CpuKernels
from specfleet_engine.kernels.cpu.library import usable_variants
from specfleet_engine.kernels.interface import Kernels
from specfleet_engine.kernels.reference import ReferenceKernels
from specfleet_engine.models.config import ModelConfig

log = logging.getLogger(__name__)


def choose_device(settings: EngineSettings) -> torch.device:
    if settings.device == Device.CUDA and not torch.cuda.is_available():
        raise StartupError("the device is cuda, but PyTorch finds no GPU; give it one, or set the device to cpu")
    if settings.device == Device.CUDA and settings.backend == Backend.CPU:
        raise StartupError("the cpu back end cannot run on the device cuda")
    on_cpu = settings.device == Device.CPU or settings.backend == Backend.CPU or not torch.cuda.is_available()
    return torch.device("cpu" if on_cpu else "cuda")


def choose_kernels(settings: EngineSettings, device: torch.device, configs: list[ModelConfig]) -> Kernels:
    threads = settings.threads or host.cores()
    if device.type == "cpu" and settings.backend != Backend.REFERENCE:
        obstacle = _obstacle(configs)
        if not obstacle:
            torch.set_num_threads(1)  # it only loads, and its threads would spin against a replica on the same cores
            return CpuKernels(usable_variants()[-1], threads)
        if settings.backend == Backend.CPU:
            raise StartupError(f"the cpu back end cannot run: {obstacle}")
        log.warning("Using the slow reference back end: %s.", obstacle)
    torch.set_num_threads(threads)
    return ReferenceKernels(device)


def _obstacle(configs: list[ModelConfig]) -> str | None:
    if not usable_variants():
        return "its C library was not built; install specfleet again with a C compiler at hand"
    for config in configs:
        widths = (config.hidden, config.intermediate, config.heads * config.head_dim)
        if config.head_dim % HEAD_MULTIPLE or any(width % WIDTH_MULTIPLE for width in widths):
            return f"widths {widths} must be multiples of {WIDTH_MULTIPLE}, and the head size of {HEAD_MULTIPLE}"
    return None

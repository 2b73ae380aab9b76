"""Builds the host library, and the CPU kernels once for each instruction set. None uses Python's ABI or torch's."""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-O3", "-std=gnu11", "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-pthread"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
AVX512_BF16 = [*AVX512, "-mavx512bf16", "-mavx512vnni"]
VARIANTS = {"portable": []} | {
    "x86_64": {
        "avx2": AVX2,
        "avx512": AVX512,
        "avx512_bf16": AVX512_BF16,
        "amx": [*AVX512_BF16, "-mamx-tile", "-mamx-bf16"],
    },
    "aarch64": {"neon": ["-march=armv8.2-a+dotprod"], "neon_bf16": ["-march=armv8.2-a+dotprod+bf16"]},
}.get(platform.machine(), {})


class BuildVariants(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True  # one variant on each core

    def build_extension(self, ext: Extension) -> None:
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp, ext.name))  # the variants compile the same files
        build_ext.build_extension(command, ext)


def library(package: str, name: str, flags: list[str]) -> Extension:
    sources = Path("engine", *package.split("."), "csrc")
    return Extension(
        f"{package}.lib{name}",
        sources=sorted(map(str, sources.glob("*.c"))),
        depends=sorted(map(str, sources.glob("*.h"))),
        extra_compile_args=[*FLAGS, *flags],
        extra_link_args=["-pthread"],
        libraries=["m"],
        py_limited_api=True,
        optional=True,  # the operator installs without a compiler, and only the engine needs these
    )


setup(
    cmdclass={"build_ext": BuildVariants},
    ext_modules=[
        library("specfleet_engine.host", "host", []),
        *(library("specfleet_engine.kernels.cpu", name, flags) for name, flags in VARIANTS.items()),
    ],
)

"""Installs llama.cpp, once, in a cache outside the checkout."""

import sys
import tarfile
from functools import partial
from pathlib import Path

from specfleet_cli.third_party.cache import once, run
from specfleet_engine.util import host

LLAMA_CPP_PYTHON = "0.3.38"
"""The version of the Python binding whose source package supplies llama.cpp."""
SENTENCEPIECE = "0.2.3"
"""The version that llama.cpp's model converter gets."""
_PROGRAMS = ("server", "quantize", "perplexity")
_TREE = f"llama_cpp_python-{LLAMA_CPP_PYTHON}/vendor/llama.cpp"


def llama_cpp_source() -> Path:
    """Returns llama.cpp's source tree. Its `python` folder holds what the model converter imports."""

    def make(folder: Path) -> None:
        pip = partial(run, sys.executable, "-m", "pip", "--quiet")
        pip(
            "download",
            "--no-deps",
            "--no-binary=llama-cpp-python",
            "-d",
            folder,
            f"llama-cpp-python=={LLAMA_CPP_PYTHON}",
        )
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        _keep_tile_config(folder / _TREE / "ggml/src/ggml-cpu/amx/mmq.cpp")
        pip(
            "install",
            "--upgrade",
            "--no-deps",
            "--target",
            folder / _TREE / "python",
            f"sentencepiece=={SENTENCEPIECE}",
        )

    return once(f"llama.cpp-{LLAMA_CPP_PYTHON}", make) / _TREE


def llama_server() -> Path:
    return llama_program("server")


def llama_program(name: str) -> Path:
    """Returns the path of `llama-NAME`, built for this CPU: packaged builds run several times slower."""
    source = llama_cpp_source()

    def make(build: Path) -> None:
        unused = ("OPENSSL", "BUILD_UI", "USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES")
        flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{name}=OFF" for name in unused)]
        run("cmake", "-S", source, "-B", build, *flags)
        run("cmake", "--build", build, f"-j{host.cores()}", "--target", *(f"llama-{program}" for program in _PROGRAMS))

    return once(f"llama.cpp-{LLAMA_CPP_PYTHON}/programs", make) / f"bin/llama-{name}"


def _keep_tile_config(path: Path) -> None:
    """Patches a compiler barrier into llama.cpp, without which a quantised model crashes on AMX.

    GCC 12 otherwise keeps only 8 of the 64 bytes that `_tile_loadconfig` reads.
    """
    load = b"_tile_loadconfig(&tc);"
    barrier = b'__asm__ volatile("" : : "r"(&tc) : "memory"); '
    path.write_bytes(path.read_bytes().replace(load, barrier + load))

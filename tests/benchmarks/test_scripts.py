"""Most benchmarks take too long to run here, and nothing else would notice that one no longer loads."""

import importlib
import pkgutil

import pytest

import benchmarks

MODULES = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]


@pytest.mark.parametrize("name", [name for name in MODULES if not name.startswith("benchmarks.gpu.")])
def test_it_loads(name):
    """tests/engine/kernels/cuda runs the GPU's benchmarks, which must first choose how Triton is imported."""
    importlib.import_module(name)

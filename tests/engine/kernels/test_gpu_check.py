"""`make gpu-check` runs on a host that has only torch, triton, transformers and pytest.

These tests start its commands on such a host. `late_imports` in cuda/conftest.py checks on the same host whatever any
of the GPU tests imports while it runs.
"""

import pytest

from tests.engine.kernels.cuda.bare_host import BareHost, allowed_distributions, recorded_imports
from tests.support.kernels import full_only

pytestmark = pytest.mark.slow

GPU_TESTS = "tests/engine/kernels/cuda"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return BareHost(tmp_path_factory.mktemp("bare_host"))


def output_of(done):
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("module", ["sentencepiece", "llguidance", "gguf", "pydantic", "grpc", "pytest_asyncio"])
def test_the_host_lacks_our_other_dependencies(host, module):
    assert "ModuleNotFoundError" in host.python("-c", f"import {module}").stderr


def test_the_host_has_what_its_packages_require():
    assert {"numpy", "tokenizers", "safetensors", "jinja2"} <= allowed_distributions()


def test_an_import_inside_a_test_is_seen_though_the_module_is_loaded(host):
    import psutil

    with recorded_imports() as statements:
        from psutil import Process

    assert Process is psutil.Process
    assert statements == {"from psutil import Process"}
    assert "No module named 'psutil'" in host.python("-c", *statements).stderr


@pytest.mark.full
def test_every_gpu_test_is_collected_and_an_engine_runs(host):
    options = ["-q", "-p", "no:cacheprovider", "-W", "ignore:Unknown config option"]
    paths = [GPU_TESTS, "--ignore", f"{GPU_TESTS}/test_without_a_gpu.py"]
    done = host.python("-m", "pytest", *options, *paths, "-k", "test_a_step_reads_the_gpu_twice_at_any_depth")
    assert "1 passed" in output_of(done)


@pytest.mark.parametrize(
    ("sections", "rows"),
    [
        (["attention"], ["| 2 x 40, 3 nodes |"]),
        full_only(["passes", "engine"], ["| tiny, int8 |", "| 20 | top_p 0.9 |", "| 2 | default |", "| Batched |"]),
        full_only(["adapters"], ["| In use |"]),
    ],
    ids=["attention", "passes and engine", "adapters"],
)
def test_the_benchmark_has_a_dry_run(host, sections, rows):
    output = output_of(host.python("-m", "benchmarks.gpu", "--dry-run", "--only", *sections))
    assert output.startswith("A dry run")
    for row in rows:
        assert row in output

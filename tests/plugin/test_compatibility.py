"""The check at start, on a made-up vLLM. `test_contract.py` runs it on the real ones."""

import pytest

from specfleet_vllm.compatibility import check
from tests.plugin.made_up_vllm import write_package

SCHEDULER = "v1/core/sched/scheduler.py"
RUNNER_V1 = "v1/worker/gpu_model_runner.py"


@pytest.fixture
def package(tmp_path):
    assert check(write_package(tmp_path)) is None
    return tmp_path


def rename(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_it_names_an_attribute_that_has_gone(package):
    rename(package / SCHEDULER, "hash_block_size", "block_size  # was hash_block_size")
    assert check(package) == f"Scheduler.__init__ in vllm/{SCHEDULER} no longer has hash_block_size"


def test_it_names_a_method_that_has_gone(package):
    rename(package / SCHEDULER, "def _free_request", "def _release")
    assert check(package) == f"vllm/{SCHEDULER} no longer defines Scheduler._free_request"


def test_it_names_a_file_that_has_gone(package):
    (package / "v1/worker/gpu/input_batch.py").unlink()
    assert check(package) == "vllm/v1/worker/gpu/input_batch.py no longer defines InputBatch"


def test_the_first_model_runner_is_checked_only_where_there_is_one(package):
    rename(package / RUNNER_V1, "drafter", "proposer")
    assert check(package).endswith("no longer has drafter")
    (package / RUNNER_V1).unlink()
    assert check(package) is None

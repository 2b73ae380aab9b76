"""A local cluster that runs vLLM pods, and the models that they serve."""

import pytest

from tests.e2e.vllm import models
from tests.support import vllm
from tests.support.cluster import running_cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with running_cluster(folder, ["operator.interval=1"], vllm_env=vllm.environment()) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    return models.generate(tmp_path_factory.mktemp("models"))

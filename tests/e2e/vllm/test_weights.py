"""Models from a bucket and a registry on the local cluster, with real vLLM."""

import pytest

from tests.e2e.vllm.models import on_vllm
from tests.e2e.weights_story import fail_with_clear_causes, serve_under_one_name
from tests.support.tiny_models import save_model

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.vllm]


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model", head_dim=32)


def test_models_come_from_both_stores_under_one_name(cluster, namespace, model, tmp_path, minio, registry):
    spec = on_vllm(model, model)
    serve_under_one_name(cluster, namespace, spec, tmp_path, minio=minio, registry=registry)


def test_a_wrong_key_and_a_cut_download_show_their_cause(cluster, namespace, model, minio):
    fail_with_clear_causes(cluster, namespace, on_vllm(model), minio=minio)

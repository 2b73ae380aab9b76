"""`target.adapters` on the local cluster, with real vLLM."""

import pytest

from tests.e2e.adapter_story import change_adapters_while_serving
from tests.e2e.vllm.models import on_vllm
from tests.support.tiny_models import save_model

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.vllm]


def test_adapters_change_with_no_restart_and_a_new_pod_starts_with_them(cluster, namespace, tmp_path):
    model = save_model(tmp_path / "model", head_dim=32)
    change_adapters_while_serving(cluster, namespace, on_vllm(model, model), tmp_path, patience_s=600)

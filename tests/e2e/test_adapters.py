"""`target.adapters` on the local cluster, with the bundled engine."""

import pytest

from tests.e2e.adapter_story import change_adapters_while_serving
from tests.support.deployment import on_cpu

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.timeout(900)]


def test_adapters_change_with_no_restart_and_a_new_pod_starts_with_them(cluster, namespace, tiny, tmp_path):
    change_adapters_while_serving(cluster, namespace, on_cpu(tiny.target, tiny.draft), tmp_path)

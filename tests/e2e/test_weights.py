"""Models from a bucket and a registry on the local cluster, with the bundled engine."""

import pytest

from tests.e2e.weights_story import apply_secret, fail_with_clear_causes, serve_and_roll_out_under_one_name, with_cache
from tests.support.deployment import Resource, eventually, on_cpu, settled
from tests.support.faulty_proxy import FaultyProxy
from tests.support.hub import read_files
from tests.support.model_stores import docker_config

pytestmark = [pytest.mark.full, pytest.mark.slow]


def test_models_come_from_both_stores_and_roll_out_under_one_name(cluster, namespace, tiny, tmp_path, minio, registry):
    spec = on_cpu(tiny.target, tiny.draft)
    serve_and_roll_out_under_one_name(cluster, namespace, spec, tmp_path, minio=minio, registry=registry)


def test_a_wrong_key_a_missing_object_and_a_cut_download_show_their_cause(cluster, namespace, tiny, minio):
    fail_with_clear_causes(cluster, namespace, on_cpu(tiny.target), minio=minio)


def test_replicas_and_a_draft_pool_that_start_together_fetch_each_model_once(cluster, namespace, tiny, registry):
    with FaultyProxy(registry.host) as proxy:
        target, draft = (registry.push(each).replace(registry.host, proxy.host) for each in (tiny.target, tiny.draft))
        apply_secret(cluster, namespace, "store", {".dockerconfigjson": docker_config(proxy.host)})
        spec = on_cpu(target, replicas=2, storageSecret="store") | {"draft": {"model": draft, "pool": {}}}
        chat = Resource(cluster, namespace, with_cache(cluster, namespace, spec))
        settled(chat)
        eventually(lambda: chat.get("deployment/chat-draft")["status"].get("readyReplicas"))
        assert proxy.sent_bytes == 2 * len(read_files(tiny.target)["model.safetensors"])

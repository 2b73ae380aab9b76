"""Models from a bucket and a registry on the local cluster, with the bundled engine."""

import copy

import pytest

from tests.e2e.adapter_story import peft_scores
from tests.e2e.weights_story import NAME, PATIENCE_S, fail_with_clear_causes, scores, serve_under_one_name
from tests.support.deployment import eventually, ips, on_cpu, settled

pytestmark = [pytest.mark.full, pytest.mark.slow]


def test_models_come_from_both_stores_and_roll_out_under_one_name(cluster, namespace, tiny, tmp_path, minio, registry):
    spec = on_cpu(tiny.target) | {"draft": {"model": tiny.draft, "pool": {}}}
    chat = serve_under_one_name(cluster, namespace, spec, tmp_path, minio=minio, registry=registry)
    eventually(lambda: chat.get("deployment/chat-draft")["status"].get("readyReplicas"))
    [gateway] = ips(chat, "gateway")
    [engine] = ips(chat, "engine")

    client = copy.copy(chat)
    client.name = NAME
    with client.traffic([gateway], max_tokens=8) as answers:
        chat.patch(target={"model": registry.push(tiny.target)})
        chat.until(lambda _: (now := ips(chat, "engine")) and engine not in now, PATIENCE_S)
        settled(chat)
    assert {answer.model for answer in answers} == {NAME}
    assert scores(gateway, NAME) == peft_scores(tiny.target, None)


def test_a_wrong_key_and_a_cut_download_show_their_cause(cluster, namespace, tiny, minio):
    fail_with_clear_causes(cluster, namespace, on_cpu(tiny.target), minio=minio)

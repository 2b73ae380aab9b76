"""Learning on real vLLM: capture, the Job, an extra replica on trial, and the rollout that promotes."""

import pytest

from specfleet_api import metrics
from tests.e2e.vllm.models import on_vllm
from tests.support.deployment import Resource, eventually, ips, pods, samples, settled
from tests.support.learning import LEARNING, checked_traffic, create_claim, learnable_pair, wait_for_learning

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.timeout(2400), pytest.mark.vllm]


def test_a_learned_draft_is_tried_in_an_extra_replica_and_rolled_out(cluster, namespace, tmp_path):
    target, draft = learnable_pair(tmp_path)
    create_claim(cluster, namespace)
    spec = on_vllm(target, kv_size="256Mi", speculation={"maxK": 4}, gateway={"replicas": 1})
    chat = Resource(cluster, namespace, spec | {"draft": {"model": draft, "learning": LEARNING}})
    settled(chat)
    with checked_traffic(chat, clients=3):
        wait_for_learning(chat, phase="Trial")
        chat.patch(draft={"learning": {"roundTokens": 10**6}})  # so that there is no second round
        assert "version 1 is faster" in chat.decided("PromoteDraft", timeout=900)
        settled(chat)
        eventually(lambda: not chat.get("deployment", "chat-trial") and len(pods(chat, "engine")) == 1)
    (engine,) = ips(chat, "engine")
    assert samples(engine, metrics.DRAFT)[0].labels["learned"].endswith("/v1")

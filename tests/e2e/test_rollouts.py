"""New revisions of the target on the local cluster, with real engines and under load."""

import pytest

from specfleet_api import metrics
from specfleet_api.kube.conditions import is_ready
from tests.e2e.rollout_story import LENIENT, Rollouts, revision_in
from tests.support.deployment import Resource, addresses_of, kill, on_cpu, pods, restarts, samples, settled
from tests.support.rollout_models import make_rollout_models

pytestmark = pytest.mark.slow

QUICK = {"speculation": {"mode": "Disabled"}, "rollout": {"unrouteDelay": "1s"}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return make_rollout_models(tmp_path_factory.mktemp("revisions"))


def test_ruined_weights_answer_nobody_and_a_revert_clears_the_stall(cluster, namespace, models):
    story = Rollouts(Resource(cluster, namespace, on_cpu(models.sound, **QUICK)))
    with story.under_load(clients=1):
        before = story.replicas()
        message = story.is_rolled_back(target={"model": models.ruined})
        assert "failed its check" in message and "the serving revision scores 2." in message
        assert "failed its check" in story.chat.warning("RollBack")
        story.chat.patch(target={"model": models.sound})
        settled(story.chat)
        assert story.replicas() == before


@pytest.mark.full
def test_the_old_revision_restarts_and_scales_after_a_failure_until_the_new_one_is_accepted(cluster, namespace, models):
    chat = Resource(cluster, namespace, on_cpu(models.sound, models.smaller, rollout=QUICK["rollout"]))
    story = Rollouts(chat)
    message = story.is_rolled_back(target={"model": models.ruined}, draft=None)
    kill(*pods(chat, "engine"))
    chat.patch(replicas=2)
    story.until(lambda: sum(is_ready(pod["status"]) for pod in pods(chat, "engine")) == 2)
    assert sum(map(restarts, pods(chat, "engine"))) == 1
    before = story.replicas()
    chat.patch(replicas=1)
    chat.kubectl("delete", "deployment/chat")
    story.until(lambda: not story.replicas() & before and any(is_ready(pod["status"]) for pod in pods(chat, "engine")))
    for address in addresses_of(pods(chat, "engine")):
        assert chat.complete(address).choices[0].message.content.isspace()
        assert samples(address, metrics.DRAFT)[0].labels["model"] == models.smaller
    assert chat.condition("Stalled", reason="CanaryFailed") and not story.canaries()

    chat.patch(rollout={"accept": revision_in(message)})
    settled(chat)
    [address] = addresses_of(pods(chat, "engine"))
    assert not chat.complete(address).choices[0].message.content.isspace()


@pytest.mark.full
def test_a_canary_stops_a_slower_revision_and_lets_sound_ones_through(cluster, namespace, models):
    spec = on_cpu(models.sound, kvCache={"size": "64Mi"}, **QUICK)
    spec["rollout"] = QUICK["rollout"] | {"canary": LENIENT | {"duration": "20s", "maxSlowdown": 1.1}}
    story = Rollouts(Resource(cluster, namespace, spec))
    assert len(pods(story.chat, "gateway")) == 2
    with story.under_load():
        assert "failed its canary: the time per token is" in story.is_rolled_back(target={"model": models.slower})

        with story.naming(models.sound):
            assert "name a model or an adapter that it lacks" in story.is_rolled_back(target={"model": models.smaller})

        def interrupt():
            story.kill_the_operator_in_mid_canary()
            story.chat.patch(rollout={"canary": LENIENT})

        endless = {"canary": LENIENT | {"duration": "1h"}}
        reason = story.goes_through(interrupt, target={"model": models.retrained}, rollout=endless)
        assert reason.count("0 of ") == 2 and "the time per token is" in reason
        story.goes_through(target={"model": models.smaller, "quantization": "int8"})
    events = story.chat.items("events", "--field-selector=reason=TryTarget")
    assert len(events) == 4 and not story.chat.items("events", "--field-selector=reason=Restore")

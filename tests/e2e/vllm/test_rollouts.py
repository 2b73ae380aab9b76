"""New revisions of the target on real vLLM, under load."""

import pytest

from tests.e2e.rollout_story import LENIENT, Rollouts
from tests.e2e.vllm.models import on_vllm
from tests.support.deployment import Resource
from tests.support.rollout_models import make_rollout_models

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.vllm]


def test_ruined_weights_are_rolled_back_and_a_sound_revision_passes_its_canary(cluster, namespace, tmp_path):
    models = make_rollout_models(tmp_path)
    rollout = {"unrouteDelay": "1s", "canary": LENIENT}
    story = Rollouts(Resource(cluster, namespace, on_vllm(models.sound, gateway={"replicas": 1}, rollout=rollout)))
    with story.under_load():
        assert "failed its check" in story.is_rolled_back(target={"model": models.ruined})
        reason = story.goes_through(target={"model": models.retrained})
    assert reason.count("0 of ") == 2 and "the time per token is" in reason and "first token is" in reason

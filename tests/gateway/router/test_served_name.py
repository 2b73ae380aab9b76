"""Two revisions behind one served name, which only their fingerprints tell apart."""

import openai
import pytest

from specfleet_api import metrics
from tests.support.gateway import engines, gateway
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.full]
NAME = "chat-large"


def test_a_stream_does_not_resume_on_other_weights_of_the_same_name(tmp_path, tiny):
    with (
        engines(tmp_path, 1, tiny.target, f"--served-name={NAME}") as (old,),
        engines(tmp_path, 1, tiny.draft, f"--served-name={NAME}", hold_load=True) as (new,),
        gateway(tmp_path, [old, new], serving=1) as front,
        old.gate("slow"),
    ):
        front.model = NAME
        stream = front.complete(max_tokens=2000, stream=True)
        first = next(stream).system_fingerprint
        with old.gate("linger"):
            (new.folder / "load").unlink()
            eventually(lambda: front.metric(metrics.REPLICAS) == 2)
            assert [model.id for model in front.openai.models.list()] == [NAME]
            old.process.kill()
        with pytest.raises(openai.APIError, match="no replica runs the model that began the reply"):
            list(stream)
        reply = front.complete()
        assert reply.model == NAME and reply.system_fingerprint != first

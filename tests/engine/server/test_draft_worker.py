"""`specfleet draft` beside `specfleet serve`."""

import grpc
import pytest

from specfleet_api import metrics
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto import specfleet_pb2_grpc as stubs
from specfleet_api.settings import EXIT_CANNOT_START
from tests.support.draft_worker import draft_worker
from tests.support.gateway import engines
from tests.support.metric_names import WORKERS
from tests.support.server import AUTH, eventually
from tests.support.tiny_models import other_tokenizer

pytestmark = pytest.mark.slow


@pytest.mark.full
def test_a_worker_needs_the_token_may_be_killed_and_forgets_a_dead_target(tmp_path, tiny):
    with draft_worker(tmp_path, tiny.draft) as first:
        flags = [f"--draft-worker={first.grpc_address}", "--mode=fixed"]
        with engines(tmp_path, 1, tiny.target, *flags) as (engine,):
            engine.wait_ready()
            eventually(lambda: engine.metric(metrics.DRAFT_WORKERS) == 1)
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                next(stubs.DraftingStub(first.channel).Propose(iter([])))
            unopened = pb.DraftRequest(sequences=[pb.SequenceDelta(sequence_id=1, tokens=[1], depth=1)])
            with pytest.raises(grpc.RpcError, match="has no init"):
                list(stubs.DraftingStub(first.channel).Propose(iter(lambda: unopened, None), metadata=AUTH))
            expected = engine.complete(max_tokens=300).choices[0].text
            assert engine.metric(metrics.ACCEPTED_TOKENS) > 100 and engine.metric(metrics.DRAFT_POOL) == 1
            assert {sample.name for sample in first.samples()} == WORKERS
            with engine.gate("slow"):
                stream = engine.complete(max_tokens=300, stream=True)
                text = "".join(next(stream).choices[0].text for _ in range(5))
                first.process.kill()
            assert text + "".join(chunk.choices[0].text for chunk in stream) == expected

            port = first.grpc_address.rpartition(":")[2]
            with draft_worker(tmp_path, tiny.draft, f"--grpc-port={port}") as second, engine.gate("slow"):
                eventually(lambda: engine.metric(metrics.DRAFT_WORKERS) == 1)
                with engine.send_unread():
                    eventually(lambda: second.metric(metrics.WORKER_KV_USAGE) > 0)
                    engine.process.kill()
                    gauges = (metrics.WORKER_TARGETS, metrics.WORKER_SEQUENCES, metrics.WORKER_KV_USAGE)
                    eventually(lambda: not any(map(second.metric, gauges)))


@pytest.mark.full
def test_a_draft_with_another_tokenizer_is_refused_on_either_side(tmp_path, tiny):
    other_tokenizer(other := tmp_path / "other")
    with (
        draft_worker(tmp_path, str(other), f"--target={tiny.target}") as checking,
        draft_worker(tmp_path, str(other)) as trusting,
        engines(tmp_path, 1, tiny.target) as (engine,),
    ):
        assert checking.process.wait(120) == EXIT_CANNOT_START and "the target's tokenizer" in checking.stderr
        engine.wait_ready().control.SetDraftPool(pb.DraftPool(workers=[trusting.grpc_address]), metadata=AUTH)
        eventually(lambda: "has another tokenizer than the target" in engine.stderr)
        assert engine.metric(metrics.DRAFT_WORKERS) == 0 and engine.complete().usage.completion_tokens == 16
        for call, message, words in (
            (engine.control.SetDraftPool, pb.DraftPool(workers=["nowhere"]), "takes HOST:PORT"),
            (engine.control.SetDraft, pb.DraftChoice(model=tiny.draft), "with a draft pool"),
        ):
            with pytest.raises(grpc.RpcError, match=words):
                call(message, metadata=AUTH)
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                call(message)

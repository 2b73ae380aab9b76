"""The target's score, and the server that withholds service because of it."""

from dataclasses import replace

import grpc
import pytest

from specfleet_api.control_messages import write_policy
from specfleet_api.policy import POLICY_ENV, WORST_BITS_PER_BYTE, Policy
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import ReplicaStub
from specfleet_engine.core.target_score import bits_per_byte
from specfleet_engine.llm import LLM
from specfleet_operator.runtimes.pages import parse_specfleet
from tests.support.reference_score import reference_score
from tests.support.rollout_models import make_rollout_models
from tests.support.server import AUTH, Server, greedy
from tests.support.tiny_models import GEMMA3, save_model
from tests.support.waiting import eventually

POISON = 13
"""The `top_k` at which a step raises, behind the gate `poison`."""


def load(model, **settings):
    return LLM(model, **{"device": "cpu", "dtype": "float32", "threads": 1, "kv_size": "16Mi"} | settings).engine


@pytest.fixture(scope="module")
def expected(tiny):
    return reference_score(tiny.target)


@pytest.mark.parametrize("settings", [{}, {"max_tokens": 48, "max_sequences": 2}])
def test_the_score_is_that_of_transformers_and_leaves_no_trace(tiny, expected, settings):
    engine = load(tiny.target, draft=tiny.draft, **settings)
    stats = replace(engine.stats)
    assert bits_per_byte(engine) == pytest.approx(expected, rel=1e-5)
    assert (engine.stats, engine.pool.usage, engine.pool.cached) == (stats, 0, 0)


def test_sliding_windows_give_the_same_score(tmp_path):
    model = save_model(tmp_path, **GEMMA3)
    engine = load(model, max_tokens=32, max_sequences=2)
    assert bits_per_byte(engine) == pytest.approx(reference_score(model), rel=1e-5)
    assert engine.pool.usage == 0


@pytest.mark.parametrize("settings", [{"kv_dtype": "int8"}, {"quantization": "int4"}, {"max_model_len": 16}])
def test_the_score_is_of_the_model_as_it_is_served(tiny, expected, settings):
    assert 1e-5 < abs(bits_per_byte(load(tiny.target, **settings)) / expected - 1) < 0.1


@pytest.mark.full
def test_two_ranks_give_the_same_score(tiny, expected):
    assert bits_per_byte(load(tiny.target, tensor_parallel=2, threads=2)) == pytest.approx(expected, rel=1e-5)


def test_a_ruined_model_stands_out_and_nan_is_worst(tmp_path):
    models = make_rollout_models(tmp_path)
    sound, smaller, ruined = (bits_per_byte(load(each)) for each in (models.sound, models.smaller, models.ruined))
    assert sound < smaller < 3 < 10 < ruined
    assert bits_per_byte(load(models.not_a_number)) == WORST_BITS_PER_BYTE


def test_a_server_above_its_limit_serves_only_once_that_is_raised(tmp_path, tiny, expected):
    def reading():
        return parse_specfleet(server.http.get("/metrics").text)

    def serves():
        """Checks that every way of asking agrees."""
        answers = {
            server.http.get("/health").is_success,
            server.http.post("/v1/completions", json={"prompt": "Once", "max_tokens": 1}).is_success,
            server.grpc_serving(),
            next(ReplicaStub(server.channel).Watch(pb.Empty())).serving,
        }
        assert len(answers) == 1
        return answers.pop()

    def set_limit(limit):
        server.control.SetPolicy(write_policy(Policy(max_bits_per_byte=limit)), metadata=AUTH)

    with Server(tmp_path, tiny.target, env={POLICY_ENV: Policy(max_bits_per_byte=2).to_json()}) as server:
        eventually(lambda: reading().withheld)
        assert reading().bits_per_byte == pytest.approx(expected, rel=1e-5)
        assert reading().has_policy(Policy(max_bits_per_byte=3))
        assert not reading().has_policy(Policy())
        set_limit(3)
        assert not serves()
        assert server.http.get("/livez").is_success
        with pytest.raises(grpc.RpcError, match=r"above its limit of 3\.00"):
            list(server.generation.Generate(greedy("Once", 1)))

        set_limit(expected + 0.01)
        server.wait_ready()
        set_limit(1)
        assert serves()
        assert not reading().withheld
        assert reading().has_policy(Policy(max_bits_per_byte=1))

        with server.gate("poison"):
            body = {"prompt": "Once", "top_k": POISON, "temperature": 1}
            assert server.http.post("/v1/completions", json=body).status_code == 500
        assert server.http.post("/v1/completions", json={"prompt": "Once", "max_tokens": -1}).status_code == 400
        assert (reading().traffic.failed, reading().traffic.finished) == (1, 1)

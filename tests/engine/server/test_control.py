import grpc
import pytest

from specfleet_api import metrics
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import ControlStub
from specfleet_operator.runtimes.pages import parse_specfleet
from tests.support.server import AUTH, TOKEN, greedy

START = pb.Policy(mode="fixed", k=3, lookup=True)


@pytest.fixture(autouse=True)
def restore_policy(server):
    yield
    server.control.SetPolicy(START, metadata=AUTH)


def refusal(call, *args, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*args, **options)
    return caught.value


@pytest.mark.parametrize(("given", "lookup"), [(None, True), (False, False)])
def test_a_policy_is_set_read_back_and_exported(server, given, lookup):
    policy = pb.Policy(mode="adaptive", k=0, probe=True, lookup=lookup)
    assert server.control.SetPolicy(pb.Policy(mode="Adaptive", k=0, probe=True, lookup=given), metadata=AUTH) == policy
    assert server.control.GetPolicy(pb.GetPolicyRequest(), metadata=AUTH) == policy
    [labels] = [sample.labels for sample in server.samples() if sample.name == metrics.POLICY]
    assert labels == {
        "model_name": server.model,
        "mode": "adaptive",
        "k": "0",
        "probe": "true",
        "lookup": str(lookup).lower(),
        "time_per_output_token_s": "0.0",
    }
    assert server.metric(metrics.K) == 0


@pytest.mark.parametrize("objective_s", [0, 1e-9, 20.3 / 1000, 999999.999])
def test_the_operator_reads_back_exactly_the_objective_that_was_set(server, objective_s):
    policy = pb.Policy(mode="adaptive", k=2, lookup=True, time_per_output_token_s=objective_s)
    assert server.control.SetPolicy(policy, metadata=AUTH) == policy
    reading = parse_specfleet(server.http.get("/metrics").text)
    assert reading.takes_objective
    assert reading.policy.time_per_output_token_s == objective_s


@pytest.mark.parametrize("objective_s", [-1, float("nan"), float("inf")])
def test_a_bad_objective_is_refused(server, objective_s):
    error = refusal(
        server.control.SetPolicy, pb.Policy(mode="fixed", time_per_output_token_s=objective_s), metadata=AUTH
    )
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "time_per_output_token_s" in error.details()


def test_changing_k_in_mid_stream_keeps_the_text(server):
    expected = server.complete("Once", 400).choices[0].text
    with server.gate("slow"):
        stream = server.generation.Generate(greedy("Once", 400))
        replies = [next(stream)]
        for k in (0, 8, 1):
            server.control.SetPolicy(pb.Policy(mode="fixed", k=k), metadata=AUTH)
            assert (server.metric(metrics.K), server.metric(metrics.RUNNING)) == (k, 1)
            replies += [next(stream) for _ in range(5)]
    assert "".join(reply.text for reply in [*replies, *stream]) == expected


@pytest.mark.parametrize("header", [None, "", TOKEN, "Bearer wrong", f"Bearer {TOKEN}x"])
def test_a_call_without_the_token_changes_and_learns_nothing(server, header):
    metadata = () if header is None else (("authorization", header),)
    for call, message in (
        (server.control.SetPolicy, pb.Policy(mode="fixed", k=1)),
        (server.control.GetPolicy, pb.GetPolicyRequest()),
    ):
        assert refusal(call, message, metadata=metadata).code() == grpc.StatusCode.UNAUTHENTICATED
    assert server.control.GetPolicy(pb.GetPolicyRequest(), metadata=AUTH) == START


@pytest.mark.parametrize(
    ("mode", "k", "named"), [("fixed", 9, "9"), ("fixed", 99, "99"), ("fast", 1, "fast"), ("", 1, "mode")]
)
def test_a_bad_policy_is_refused(server, mode, k, named):
    error = refusal(server.control.SetPolicy, pb.Policy(mode=mode, k=k), metadata=AUTH)
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert named in error.details()
    assert server.control.GetPolicy(pb.GetPolicyRequest(), metadata=AUTH) == START


def test_the_public_port_has_no_control(server):
    assert refusal(ControlStub(server.channel).SetPolicy, START, metadata=AUTH).code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_salt_keeps_outputs_apart_over_http_and_grpc(server):
    def replayed(salt):
        sampling = pb.Sampling(temperature=2, seed=1, max_tokens=60, ignore_eos=True)
        return len(list(server.generation.Generate(greedy("Once", 60, sampling=sampling, cache_salt=salt)))) < 30

    server.control.SetPolicy(pb.Policy(mode="adaptive", k=0), metadata=AUTH)
    server.complete("Once", 60, temperature=2, seed=1, extra_body={"cache_salt": "one"})
    assert [replayed(salt) for salt in ("", "two", "one")] == [False, False, True]

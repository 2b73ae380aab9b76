import grpc
import pytest

from specfleet_api.proto import specfleet_pb2 as pb
from tests.support.server import greedy


def text(replies):
    return "".join(reply.text for reply in replies)


def tokens(replies):
    return [token for reply in replies for token in reply.token_ids]


def test_generate_equals_http(server):
    expected = server.complete("Once", 40)
    replies = list(server.generation.Generate(greedy("Once", 40, model="chat")))
    assert text(replies) == expected.choices[0].text
    assert [reply.finish_reason for reply in replies] == [""] * (len(replies) - 1) + ["length"]
    assert (len(tokens(replies)), replies[-1].prompt_tokens, replies[-1].completion_tokens) == (40, 4, 40)
    assert {reply.fingerprint for reply in replies} == {expected.system_fingerprint}


def test_chat_and_token_prompts_agree_and_unset_sampling_has_the_http_defaults(server):
    message = {"role": "user", "content": "Hi"}
    ids = server.http.post("/tokenize", json={"messages": [message]}).json()["tokens"]
    expected = server.complete(ids, 20, temperature=None, seed=0).choices[0].text
    sampling = pb.Sampling(seed=0, max_tokens=20, ignore_eos=True)
    for prompt in ({"chat": pb.Chat(messages=[message])}, {"tokens": pb.Tokens(ids=ids)}):
        assert text(server.generation.Generate(pb.GenerateRequest(sampling=sampling, **prompt))) == expected


def test_a_sampled_reply_resumes_from_any_reply(server):
    request = {"text": "Once", "sampling": pb.Sampling(seed=5, max_tokens=60, ignore_eos=True)}
    whole = list(server.generation.Generate(pb.GenerateRequest(**request)))
    for cut in range(1, len(whole)):
        sent = whole[:cut]
        resumed = pb.GenerateRequest(**request, generated=tokens(sent), fingerprint=sent[0].fingerprint)
        rest = list(server.generation.Generate(resumed))
        assert tokens(sent + rest) == tokens(whole)
        assert text(sent + rest) == text(whole)
        assert (rest[-1].prompt_tokens, rest[-1].completion_tokens) == (4, 60)


@pytest.mark.parametrize(
    ("message", "param"),
    [
        (pb.GenerateRequest(), "prompt"),
        (greedy("", 1), "prompt"),
        (greedy("a", 0), "max_tokens"),
        (pb.GenerateRequest(chat=pb.Chat()), "messages"),
        (pb.GenerateRequest(text="a", sampling=pb.Sampling(temperature=float("nan"))), "temperature"),
        (greedy("a", 5, generated=[999]), "generated"),
        (greedy("a", 5, generated=[5], fingerprint="another model"), "fingerprint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(server, message, param):
    with pytest.raises(grpc.RpcError) as caught:
        next(server.generation.Generate(message))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert dict(caught.value.trailing_metadata())["param"] == param


def test_an_unknown_model_is_not_found(server):
    assert server.generation.Generate(greedy("a", 1, model="nope")).code() == grpc.StatusCode.NOT_FOUND


def test_standard_health(server):
    assert server.grpc_serving()
    assert server.grpc_serving("specfleet.v1.Generation")

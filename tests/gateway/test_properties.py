"""Whatever a client sends gets a reply or a refusal, from an engine and through a gateway, and never a 500."""

import json
import re
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

import grpc
import pytest
from google.protobuf import json_format
from hypothesis import assume, given
from hypothesis import strategies as st

from specfleet_api.proto import specfleet_pb2 as pb
from tests.support.draft_worker import draft_worker
from tests.support.gateway import engines, gateway
from tests.support.mutations import damaged, mutated, seeded
from tests.support.server import AUTH

NUMBERS = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "max_tokens": 3, "min_tokens": 1}
NUMBERS |= {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.2}
SAMPLING = NUMBERS | {"stop": ["zz"], "stop_token_ids": [7], "logit_bias": {"9": 1}, "ignore_eos": True}
SHARED = SAMPLING | {"n": 2, "cache_salt": "a", "stream": False, "return_token_ids": True, "request_id": "r"}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "maxItems": 2, "items": {"enum": [1]}}}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
USER = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
TOOLS = {
    "messages": [
        USER,
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}}
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA}
ITEMS = [
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"type": "function_call_output", "call_id": "c", "output": "1"},
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
]
BLOCKS = [
    {"type": "thinking", "thinking": "Hm"},
    {"type": "text", "text": "So"},
    {"type": "tool_use", "id": "c", "name": "f", "input": {}},
]
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": USER["content"], "is_error": True}
THINKING = {"type": "enabled", "budget_tokens": 1}
BODIES = {
    "/v1/completions": [SHARED | {"prompt": p, "echo": True, "logprobs": 2} for p in ("Once", [[3, 4], "b"])],
    "/v1/chat/completions": [
        SHARED | STREAMED | {"messages": [USER], "logprobs": True, "top_logprobs": 1},
        SHARED
        | {"messages": [USER | {"role": "judge", "name": "a"}], "prompt_logprobs": 1, "thinking_token_budget": 1},
        {"messages": [USER], "max_tokens": 3, "structured_outputs": {"choice": ["a", "b"]}},
        {"messages": [USER], "max_tokens": 3} | FORMAT,
        {"max_tokens": 3} | TOOLS,
    ],
    "/v1/responses": [
        {"input": "Hi", "instructions": "a", "max_output_tokens": 3, "stream": True, "metadata": {"a": "b"}},
        {"input": ITEMS, "max_output_tokens": 3, "reasoning": {"effort": "low"}, "text": {"format": {"type": "text"}}},
        {"input": "Hi", "max_output_tokens": 3, "tools": [FUNCTION], "tool_choice": FUNCTION},
    ],
    "/v1/messages": [
        {"messages": [USER], "system": "a", "max_tokens": 3, "stream": True, "stop_sequences": ["z"]},
        {"messages": [USER, {"role": "assistant", "content": BLOCKS[:2]}], "max_tokens": 3, "thinking": THINKING},
        {
            "messages": [USER, {"role": "assistant", "content": BLOCKS}, {"role": "user", "content": [RESULT]}],
            "max_tokens": 3,
            "tools": [{"name": "f", "input_schema": SCHEMA}],
            "tool_choice": {"type": "none"},
        },
    ],
    "/tokenize": [{"prompt": "Once", "model": "chat", "return_token_strs": True}, TOOLS],
    "/detokenize": [{"tokens": [3, 4]}],
}
MESSAGES = [
    {"sampling": SAMPLING | {"logprobs": 1, "choice": 1, "prompt_logprobs": True}, "tokens": {"ids": [3, 4]}},
    {"sampling": SAMPLING, "chat": {"messages": [{"role": "user", "content": "Hi"}], "tools": ""}, "generated": [5]},
    {"sampling": {"max_tokens": 3, "schema": json.dumps(SCHEMA)}, "text": "a", "generated": [92], "fingerprint": ""},
]
ENCODED = [json_format.ParseDict(message, pb.GenerateRequest()).SerializeToString() for message in MESSAGES]


@pytest.fixture(scope="module", params=["engine", "gateway"])
def front(request, server, tmp_path_factory):
    if request.param == "engine":
        yield server
    else:
        with gateway(tmp_path_factory.mktemp("front"), [server], "--alias=chat") as front:
            yield front
    server.wait_idle()
    assert "Traceback" not in server.stderr


@pytest.mark.parametrize("path", BODIES)
@seeded(150)
@given(data=st.data())
def test_any_http_body(front, path, data):
    texts = [json.dumps(body).encode() for body in BODIES[path]]
    reply = front.http.post(path, content=data.draw(mutated(*BODIES[path]).map(json.dumps) | damaged(*texts)))
    assert reply.status_code in (200, 400, 404, 429), reply.text
    if not reply.is_success:
        assert reply.json()["error"]["message"]
    elif reply.text.startswith("data: "):
        assert reply.text.endswith("data: [DONE]\n\n")
    elif reply.text.startswith("event: "):
        assert re.findall("^event: (.*)", reply.text, re.M)[-1] in (
            "response.completed",
            "response.incomplete",
            "message_stop",
        )


def encoded(message, kind=pb.GenerateRequest):
    with suppress(json_format.ParseError, OverflowError, SystemError, UnicodeError):
        return json_format.ParseDict(message, kind()).SerializeToString()
    return assume(False)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Bool value:FutureWarning")
@seeded(200)
@given(mutated(*MESSAGES).map(encoded) | damaged(*ENCODED))
def test_any_grpc_message(front, data):
    call = front.channel.unary_stream("/specfleet.v1.Generation/Generate", None, pb.GenerateReply.FromString)
    try:
        assert list(call(data, timeout=60))[-1].finish_reason
    except grpc.RpcError as error:
        assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), error.details()


@pytest.mark.parametrize("method", ["Tokenize", "Detokenize", "Relay"])
@seeded(60)
@given(data=st.data())
def test_any_message_to_the_other_methods(front, method, data):
    relayed = [pb.Relayed(request=pb.GenerateRequest.FromString(each)).SerializeToString() for each in ENCODED]
    samples = {"Tokenize": ENCODED, "Detokenize": [pb.Tokens(ids=[3, 200]).SerializeToString()], "Relay": relayed}
    call = front.channel.stream_stream(f"/specfleet.v1.Generation/{method}")
    try:
        assert list(call(iter([data.draw(damaged(*samples[method]))]), timeout=60))
    except grpc.RpcError as error:
        assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), error.details()


CONTROLS = {
    "SetPolicy": [pb.Policy(mode=mode, k=3, probe=True, lookup=False) for mode in ("adaptive", "fixed")],
    "SetDraft": [pb.DraftChoice(model="/absent/draft", revision="main", quantization="int8")],
}


@pytest.mark.full
def test_any_control_message(tmp_path, tiny):
    @seeded(150)
    @given(st.sampled_from(list(CONTROLS)), st.data())
    def send(method, data):
        message = data.draw(damaged(*(each.SerializeToString() for each in CONTROLS[method])))
        try:
            engine.control_channel.unary_unary(f"/specfleet.v1.Control/{method}")(message, timeout=60, metadata=AUTH)
        except grpc.RpcError as error:
            assert error.code().name == "INVALID_ARGUMENT", error.details()

    with engines(tmp_path, 1, tiny.target, f"--draft={tiny.draft}") as (engine,):
        expected = engine.wait_ready().complete().choices[0].text
        send()
        assert engine.complete().choices[0].text == expected


DELTA = {"sequence_id": 1, "tokens": [3, 4, 5], "depth": 3, "acceptance": 0.8}
INIT = {"sampling": NUMBERS, "prompt_tokens": 2, "salt": "a"}
DRAFT_REQUESTS = [
    {
        "id": 1,
        "kind": kind,
        "sequences": [DELTA | {"init": INIT}],
        "min_probability": 0.1,
        "tokens_per_s": 1,
        "forget": [2],
    }
    for kind in range(3)
]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Bool value:FutureWarning")
def test_any_request_to_a_draft_worker(tmp_path, tiny):
    def propose(message):
        call = worker.channel.stream_stream("/specfleet.v1.Drafting/Propose", None, pb.DraftResponse.FromString)
        outbox = SimpleQueue()
        outbox.put(message)
        outbox.put(last.SerializeToString())
        try:
            responses = call(iter(outbox.get, None), timeout=60, metadata=AUTH)
            return next(response for response in responses if response.id == last.id)
        finally:
            outbox.put(None)

    @seeded(200)
    @given(
        mutated(*DRAFT_REQUESTS).map(partial(encoded, kind=pb.DraftRequest))
        | damaged(*(encoded(each, pb.DraftRequest) for each in DRAFT_REQUESTS))
    )
    def send(message):
        try:
            propose(message)
        except grpc.RpcError as error:
            assert error.code().name == "INVALID_ARGUMENT", error.details()

    last = json_format.ParseDict(DRAFT_REQUESTS[0] | {"id": 77}, pb.DraftRequest())
    last.sequences[0].sequence_id = 77
    with draft_worker(tmp_path, tiny.draft) as worker:
        worker.wait_ready()
        send()
        for _ in range(1000):  # The refusal races with the worker's first message.
            with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                propose(b"\xff")
        assert propose(b"").trees[0].nodes and "Traceback" not in worker.stderr

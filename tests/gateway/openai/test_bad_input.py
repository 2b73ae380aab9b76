import json

import openai
import pytest

from specfleet_gateway.generator import MAX_REQUEST_BYTES

BAD_SCHEMAS = [
    {"type": "colour"},
    {"type": "array", "uniqueItems": True},
    {"type": "integer", "minimum": 2, "maximum": 1},
    {"$ref": "#/$defs/missing"},
    {"$ref": "elsewhere.json"},
    {"const": "\ud800"},
    {"enum": list(range(20_000))},
    json.loads('{"items": ' * 70 + "{}" + "}" * 70),
    {"type": "string", "pattern": "("},
    {"type": "object", "x-guidance": {"key_separator": "="}},
    {"type": "integer", "multipleOf": 9_999_991},
    {"$ref": "#/$defs/0", "$defs": {i: {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(1200)} | {1200: {}}},
]


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def assert_refused(response, status, param):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param in error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("param", "values"),
    [
        ("prompt", [None, "", [], [[]], "a" * 2048, "\ud800", 5, ["a", 1], [1, "a"], [True], [-1], [258], [2**70]]),
        ("model", [5, ["chat"]]),
        ("temperature", [-0.1, 2.1, float("nan"), float("inf"), 10**400, "1", True]),
        ("top_p", [0, 1.1, float("nan")]),
        ("top_k", [-2, 1.5, 2**31]),
        ("seed", [2**63, "1"]),
        ("max_tokens", [0, -1, 1.5, "1", True, 2**31]),
        ("max_completion_tokens", [0]),
        ("stop", ["", [""], 1, [1], ["\udfff"], ["a"] * 65, "a" * 1025]),
        ("ignore_eos", ["yes"]),
        ("stream", ["\ud800", 1]),
        ("stream_options", [[], {"include_usage": "yes"}]),
        ("prompt", [["a"] * 129, ["a", ""], [[1], [258]]]),
        ("n", [0, 129, True]),
        ("logprobs", [-1, 21, True]),
        ("top_logprobs", [1]),
        ("echo", [1]),
        ("min_p", [-0.1, 1.1]),
        ("min_tokens", [-1, 17]),
        ("repetition_penalty", [0, 101]),
        ("stop_token_ids", [[258], [-1], [2**70], [1] * 1025, 5]),
        ("guided_choice", [["yes", "no"]]),
        ("presence_penalty", [2.5]),
        ("frequency_penalty", [-3]),
        ("logit_bias", [{"1": 101}, {"258": 1}, {"a": 1}, {"1": "1"}, dict.fromkeys(range(1025), 1)]),
        ("tools", [[{"type": "function", "function": {"name": "f"}}]]),
        ("response_format", [{"type": "xml"}, {"type": "json_schema"}, *map(held_to, BAD_SCHEMAS)]),
    ],
)
def test_a_bad_field_is_named_before_any_stream(server, param, values, stream):
    for value in values:
        body = json.dumps({"prompt": "a", "stream": stream, param: value})
        assert_refused(server.http.post("/v1/completions", content=body), 400, param)


@pytest.mark.parametrize(
    "messages",
    [
        None,
        [],
        "hello",
        ["hello"],
        [{"content": "a"}],
        [{"role": "user"}],
        [{"role": "a wizard", "content": "a"}],
        [{"role": "user", "content": 5}],
        [{"role": "user", "content": "\ud800"}],
        [{"role": "user", "content": [{"type": "text", "text": "\ud800"}]}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
        [{"role": "assistant", "tool_calls": [{"id": "1"}]}],
        [{"role": "user", "content": "a" * 2048}],
        [{"role": "user", "content": [{"type": "text", "text": ""}] * 4096}],
    ],
)
def test_bad_messages_are_named(server, messages):
    assert_refused(
        server.http.post("/v1/chat/completions", content=json.dumps({"messages": messages})), 400, "messages"
    )


@pytest.mark.parametrize(
    "body",
    [b"", b'{"prompt": ', b"[]", b"null", b'{"prompt": "\xff"}', b"[" * 100_000, b'{"seed": %b}' % (b"1" * 5000)],
    ids=lambda body: repr(body[:14]),
)
def test_a_body_that_is_no_json_object(server, body):
    assert_refused(server.http.post("/v1/completions", content=body), 400, "body")


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit_is_exact(server, chunked):
    def post(size):
        body = b'{"prompt": "a", "max_tokens": 1}'.ljust(size)
        return server.http.post("/v1/completions", content=iter([body[:9], body[9:]]) if chunked else body)

    assert_refused(post(MAX_REQUEST_BYTES + 1), 413, "body")
    assert post(MAX_REQUEST_BYTES).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "\ud800"}, "prompt"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [2**70]}, "tokens"),
    ],
)
def test_bad_tokenizer_requests(server, path, body, param):
    assert_refused(server.http.post(path, content=json.dumps(body)), 400, param)


def test_an_unknown_model_is_not_found(server):
    with pytest.raises(openai.NotFoundError, match="nope") as caught:
        server.openai.completions.create(model="nope", prompt="a", stream=True)
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")
    assert_refused(server.http.post("/v1/completions", content=r'{"prompt": "a", "model": "\ud800"}'), 404, "model")


def test_an_unknown_route_or_method_has_the_same_shape(server):
    for path, status in (("/v1/embeddings", 404), ("/v1/completions", 405)):
        response = server.http.get(path)
        assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


def test_bad_requests_leave_a_running_stream_alone(server):
    expected = server.complete(max_tokens=200).choices[0].text
    with server.gate("slow"):
        stream = server.complete(max_tokens=200, stream=True)
        for body in ("{", '{"prompt": [999]}', '{"prompt": ""}'):
            assert server.http.post("/v1/completions", content=body).status_code == 400
    assert "".join(chunk.choices[0].text for chunk in stream) == expected


def test_too_many_messages_are_refused_before_they_are_read(server):
    response = server.http.post("/v1/chat/completions", json={"messages": [{}] * 4097})
    assert_refused(response, 400, "messages")
    assert "4096" in response.text


def test_tokenize_counts_past_the_context_but_refuses_what_could_never_fit(server):
    assert server.http.post("/tokenize", json={"prompt": "a" * 3000}).json()["count"] == 3000
    assert_refused(server.http.post("/tokenize", json={"prompt": "a" * 1_000_000}), 400, "prompt")

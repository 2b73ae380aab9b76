"""vLLM's parameters beyond its own checks: what each does here, and that none is ignored."""

import json

import pytest
import torch

from tests.support.engine import oracle_logits

MESSAGES = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": 12}


def post(front, path, **body):
    return front.http.post(path, json=GREEDY | body).raise_for_status().json()


def complete(front, **body):
    return post(front, "/v1/completions", **{"prompt": "Once"} | body)["choices"]


def events(front, path, **body):
    lines = front.http.post(path, json=GREEDY | body | {"stream": True}).text.split("\n\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def test_prompt_logprobs_are_transformers_and_leave_the_outputs_count_alone(front):
    prompt = [70, 71, 72, 73]
    expected = torch.log_softmax(oracle_logits(front.model, prompt), -1)
    (choice,) = complete(front, prompt=prompt, prompt_logprobs=3, logprobs=1)
    assert choice["prompt_logprobs"][0] is None
    for row, token, scores in zip(expected, prompt[1:], choice["prompt_logprobs"][1:], strict=False):
        ranks = {token: int((row > row[token]).sum()) + 1} | {
            best: rank for rank, best in enumerate(row.topk(3).indices.tolist(), 1)
        }
        assert [(int(key), score["rank"]) for key, score in scores.items()] == list(ranks.items())
        assert [score["logprob"] for score in scores.values()] == pytest.approx(row[list(ranks)].tolist(), abs=1e-3)
    assert list(map(len, choice["logprobs"]["top_logprobs"])) == [1] * 12


def test_token_ids_are_returned_whole_and_streamed(front, reference):
    choices = complete(front, prompt=["Once", "Twice"], n=2, return_token_ids=True)
    assert [each["prompt_token_ids"] for each in choices] == [reference.encode(p) for p in ["Once"] * 2 + ["Twice"] * 2]
    assert [reference.decode(each["token_ids"], skip_special_tokens=True) for each in choices] == [
        each["text"] for each in choices
    ]

    whole = post(front, "/v1/chat/completions", messages=MESSAGES, return_token_ids=True)
    prompt = reference.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    streamed = events(front, "/v1/chat/completions", messages=MESSAGES, return_token_ids=True)
    assert whole["prompt_token_ids"] == prompt
    assert [event.get("prompt_token_ids") for event in streamed] == [prompt] + [None] * (len(streamed) - 1)
    assert [token for event in streamed for token in event["choices"][0]["token_ids"]] == whole["choices"][0][
        "token_ids"
    ]


def test_tokens_can_be_named_by_their_ids(front):
    (choice,) = complete(front, logprobs=0, return_token_ids=True, return_tokens_as_token_ids=True)
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


def test_the_stop_that_ended_a_reply_is_named_and_may_be_kept(front):
    held = {"structured_outputs": {"choice": ["one, two"]}}
    for kept, text in ((False, "one"), (True, "one, ")):
        (choice,) = complete(front, stop=["x", ", "], include_stop_str_in_output=kept, **held)
        assert (choice["text"], choice["stop_reason"]) == (text, ", ")
    (free,) = complete(front, return_token_ids=True)
    (stopped,) = complete(front, stop_token_ids=free["token_ids"][2:3])
    assert (free["stop_reason"], stopped["stop_reason"]) == (None, free["token_ids"][2])


def test_a_reply_follows_a_grammar(front):
    grammar = 'root ::= thought ("+" thought){2}\nthought ::= "ä" | [x-z]'
    choices = complete(front, structured_outputs={"grammar": grammar}, temperature=1, seed=0, n=4)
    for choice in choices:
        assert [term in "äxyz" for term in choice["text"].split("+")] == [True] * 3


@pytest.mark.parametrize("text", ["a/b\\c", "a\n b#&~-", "^[é]$", '"'])
def test_a_choice_is_taken_literally(engine, text):
    assert complete(engine, structured_outputs={"choice": [text]})[0]["text"] == text


def test_a_regex_may_have_anchors(engine):
    assert complete(engine, structured_outputs={"regex": r"^a{3}\/$"})[0]["text"] == "aaa/"


def test_the_request_id_names_the_reply_and_may_repeat(front):
    for _ in range(2):
        reply = front.http.post("/invocations", json=GREEDY | {"prompt": "Once", "request_id": "mine"})
        assert (reply.json()["id"], reply.headers["x-request-id"]) == ("cmpl-mine", "mine")


TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one of"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "either"),
        ({"structured_outputs": {"regex": "a"}, "tools": [TOOL]}, "with tools"),
        ({"structured_outputs": {"regex": "a" * 70_000}}, "the limit is 65536"),
        ({"stream": True, "prompt_logprobs": 1}, "cannot be streamed"),
        ({"structured_outputs": {"choice": []}}, "choice"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
        ({"structured_outputs": {"grammar": 'start: "lark"'}}, "not valid GBNF"),
        ({"structured_outputs": {"grammar": "root ::= " + "(" * 20_000}}, "not valid GBNF"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag: is not supported"),
        ({"structured_outputs": {"json_object": True, "whitespace_pattern": " "}}, "whitespace_pattern: is not"),
        ({"guided_json": {}}, "use structured_outputs"),
    ],
)
def test_what_cannot_be_honoured_is_refused(engine, fields, words):
    reply = engine.http.post("/v1/chat/completions", json={"messages": MESSAGES} | fields)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


_GENERATION = """
    model frequency_penalty presence_penalty repetition_penalty logit_bias logprobs max_tokens min_tokens n seed stop
    stream stream_options temperature top_p top_k min_p user echo response_format structured_outputs use_beam_search
    length_penalty watermarking stop_token_ids include_stop_str_in_output ignore_eos skip_special_tokens
    spaces_between_special_tokens truncate_prompt_tokens truncation_side prompt_logprobs logprob_token_ids
    allowed_token_ids bad_words add_special_tokens priority request_id session_id return_tokens_as_token_ids
    return_token_ids return_weight_versions routed_experts_prompt_start return_token_offsets mm_payload
    return_mm_kwargs cache_salt kv_transfer_params ec_transfer_params vllm_xargs repetition_detection
    thinking_token_budget stream_interval
"""
_TEMPLATE = """
    messages tools reasoning_effort add_generation_prompt continue_final_message documents chat_template
    chat_template_kwargs media_io_kwargs mm_processor_kwargs
"""
_CHAT = "top_logprobs max_completion_tokens tool_choice parallel_tool_calls include_reasoning return_prompt_text"
VLLM_PARAMETERS = {
    "/v1/chat/completions": _GENERATION + _TEMPLATE + _CHAT,
    "/v1/completions": _GENERATION + "prompt suffix prompt_embeds",
    "/tokenize": _TEMPLATE + "model prompt add_special_tokens return_token_strs response_format",
}
"""The fields of these requests in vLLM 0.36."""


@pytest.mark.parametrize("path", VLLM_PARAMETERS)
def test_no_parameter_is_passed_over(engine, path):
    """A value that suits none of them shows that each is read."""
    body = {"prompt": "Once"} if path == "/v1/completions" else {"messages": MESSAGES}
    for name in VLLM_PARAMETERS[path].split():
        reply = engine.http.post(path, json=body | {name: [[[0.5]]]})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)

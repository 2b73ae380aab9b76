import json
import re

import jsonschema
import openai
import pytest

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a tree."}]
TREES = ["oak", "ash (common)", "yew.*"]
BASE_AND_ADAPTER = pytest.mark.parametrize("model", ["", "tuned"])


def chat(front, model="", messages=MESSAGES, extra=None, **options):
    options = {"max_completion_tokens": 6, "temperature": 0} | options
    return front.openai.chat.completions.create(
        model=model or front.model, messages=messages, extra_body=extra, **options
    )


def text(completion):
    return completion.choices[0].message.content


def refused(front, **options):
    """Returns the parameter that the 400 names."""
    with pytest.raises(openai.BadRequestError) as caught:
        chat(front, **options)
    return caught.value.param


def held_texts(front, **options):
    """Returns a few samples under a constraint, each of which must have ended by itself."""
    choices = chat(front, n=4, temperature=1, seed=1, max_completion_tokens=400, **options).choices
    assert {choice.finish_reason for choice in choices} == {"stop"}
    return [choice.message.content for choice in choices]


@BASE_AND_ADAPTER
def test_logprobs_are_absent_unless_asked_for(front, model):
    assert chat(front, model, logprobs=False).choices[0].logprobs is None


@BASE_AND_ADAPTER
@pytest.mark.parametrize("top", [0, 5])
def test_each_token_has_as_many_alternatives_as_asked_for(front, model, top):
    entries = chat(front, model, logprobs=True, top_logprobs=top).choices[0].logprobs.content
    assert [len(entry.top_logprobs) for entry in entries] == [top] * 6


@BASE_AND_ADAPTER
def test_over_twenty_alternatives_are_refused_and_do_no_harm(front, model):
    for stream in (False, True):
        assert refused(front, model=model, logprobs=True, top_logprobs=21, stream=stream) == "top_logprobs"
    assert text(chat(front, model))


@pytest.mark.parametrize("top", [0, 1])
def test_the_prompt_is_scored_on_request(front, top):
    completion = chat(front, extra={"prompt_logprobs": top})
    assert len(completion.prompt_logprobs) == completion.usage.prompt_tokens
    assert completion.choices[0].logprobs is None


def test_the_prompt_is_not_scored_otherwise(front):
    assert chat(front).prompt_logprobs is None


def test_the_whole_vocabulary_is_not_scored(front):
    assert refused(front, extra={"prompt_logprobs": -1}) == "prompt_logprobs"


def test_a_prompts_token_comes_with_its_alternatives(front):
    for top in (1, 2):
        scores = chat(front, extra={"prompt_logprobs": top}).prompt_logprobs[3]
        assert [score["rank"] for score in scores.values() if score["rank"] <= top] in ([1], [1, 2], [2, 1])
        assert top <= len(scores) <= top + 1


@BASE_AND_ADAPTER
def test_a_conversation_has_its_usage_and_goes_on(front, reference, model):
    completion = chat(front, model, logprobs=True, top_logprobs=5)
    (choice,) = completion.choices
    prompt_tokens = len(reference.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False))
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt_tokens, 6, prompt_tokens + 6)
    assert completion.id and (choice.finish_reason, choice.message.role) == ("length", "assistant")
    assert text(chat(front, model, [*MESSAGES, choice.message, {"role": "user", "content": "Another."}]))


@BASE_AND_ADAPTER
def test_a_stream_adds_up_to_the_whole_reply_and_finishes_once(front, model):
    choices = [event.choices[0] for event in chat(front, model, stream=True)]
    assert "".join(choice.delta.content or "" for choice in choices) == text(chat(front, model))
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert {choice.delta.role for choice in choices} - {None} == {"assistant"}
    assert choices[-1].delta.content


@BASE_AND_ADAPTER
def test_stream_options_say_where_usage_goes(front, model):
    def events(**options):
        return list(chat(front, model, stream=True, stream_options=options))

    assert not any(event.usage for event in events(include_usage=False))
    *others, last = events(include_usage=True, continuous_usage_stats=False)
    assert not any(event.usage for event in others)
    assert (last.choices, last.usage.total_tokens) == ([], last.usage.prompt_tokens + 6)
    *counts, total = (
        event.usage.completion_tokens for event in events(include_usage=True, continuous_usage_stats=True)
    )
    assert (counts, counts[-1], total) == (sorted(set(counts)), 6, 6)
    for value in (None, True):
        assert refused(front, model=model, stream_options={"include_usage": value}) == "stream_options"


def test_a_reply_is_one_of_the_choices(front):
    assert set(held_texts(front, extra={"structured_outputs": {"choice": TREES}})) <= set(TREES)


def test_a_reply_meets_the_schema_in_structured_outputs(front):
    fields = {"name": {"type": "string", "maxLength": 5}, "rings": {"type": "integer", "minimum": 1, "maximum": 99}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    for given in (schema, json.dumps(schema)):
        for reply in held_texts(front, extra={"structured_outputs": {"json": given}}):
            jsonschema.validate(json.loads(reply), schema)


def test_a_reply_matches_the_regex(front):
    pattern = r"\d{4}/(0[1-9]|1[0-2])"
    for reply in held_texts(front, extra={"structured_outputs": {"regex": pattern}}):
        assert re.fullmatch(pattern, reply)


def test_a_regex_that_is_no_string_is_refused(front):
    assert refused(front, extra={"structured_outputs": {"regex": {"a": "b"}}}) == "structured_outputs"


def test_logprobs_stay_finite_under_a_constraint(front):
    completion = chat(front, logprobs=True, top_logprobs=5, extra={"structured_outputs": {"choice": TREES}})
    values = [each.logprob for each in completion.choices[0].logprobs.content[0].top_logprobs]
    assert len(values) == 5 and min(values) >= -9999


def test_the_format_json_object_gives_an_object(front, reference):
    closing = dict.fromkeys(reference.convert_tokens_to_ids(['"', "}"]), 8)  # A random model would write on and on.
    for reply in held_texts(front, response_format={"type": "json_object"}, logit_bias=closing):
        assert isinstance(json.loads(reply), dict)


def test_the_format_json_schema_gives_json_where_there_was_none(front):
    with pytest.raises(json.JSONDecodeError):
        json.loads(text(chat(front)))
    schema = {"type": "object", "properties": {"tall": {"type": "boolean"}}, "additionalProperties": False}
    for reply in held_texts(
        front, response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    ):
        jsonschema.validate(json.loads(reply), schema)


def test_the_format_text_changes_nothing(front):
    assert text(chat(front, response_format={"type": "text"})) == text(chat(front))


def test_a_messages_unknown_field_changes_nothing(front):
    assert text(chat(front, messages=[message | {"colour": "red"} for message in MESSAGES])) == text(chat(front))


def test_content_may_be_a_list_of_parts(front):
    messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in MESSAGES]
    assert text(chat(front, messages=messages)) == text(chat(front))


def test_a_role_may_be_any_that_the_template_takes(front):
    replies = [
        chat(front, messages=[{"role": "forest-ranger", "content": content}])
        for content in ("Hi", [{"type": "text", "text": "Hi"}])
    ]
    assert text(replies[0]) == text(replies[1])


def test_a_seed_past_64_bits_is_refused(front):
    assert {refused(front, seed=seed) for seed in (-(2**63) - 1, 2**63)} == {"seed"}


def test_invocations_answers_as_a_chat_completion(front):
    """vLLM's check compares the raw JSON, and so also needs a null for each field that this server leaves out."""
    expected = chat(front).model_dump()
    body = {"model": front.model, "messages": MESSAGES, "max_completion_tokens": 6, "temperature": 0}
    reply = front.http.post("/invocations", json=body).json()
    assert openai.types.chat.ChatCompletion(**reply).model_dump()["choices"] == expected["choices"]


def test_n_choices_are_numbered_and_differ(front):
    choices = chat(front, n=3, temperature=1, seed=4).choices
    assert [choice.index for choice in choices] == [0, 1, 2]
    assert len({choice.message.content for choice in choices} - {""}) == 3


def test_n_choices_share_a_stream(front):
    texts = ["", ""]
    for event in chat(front, n=2, temperature=1, seed=4, stream=True):
        texts[event.choices[0].index] += event.choices[0].delta.content or ""
    assert texts == [choice.message.content for choice in chat(front, n=2, temperature=1, seed=4).choices]


def test_n_choices_repeat_with_their_seed(front):
    first, second = (chat(front, n=2, temperature=0.8, seed=5).choices for _ in range(2))
    assert len(first) == 2 and first == second


def test_n_of_one_is_one_choice(front):
    assert [(choice.index, choice.message.content) for choice in chat(front, n=1).choices] == [(0, text(chat(front)))]

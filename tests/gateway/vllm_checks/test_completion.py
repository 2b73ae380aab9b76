import openai
import pytest

PROMPT = "The oldest tree"
TOKENS = [70, 71, 72, 73]


def complete(front, prompt=PROMPT, extra=None, **options):
    options = {"max_tokens": 6, "temperature": 0} | options
    return front.openai.completions.create(model=front.model, prompt=prompt, extra_body=extra, **options)


def refused(front, **options):
    """Returns the parameter that the 400 names."""
    with pytest.raises(openai.BadRequestError) as caught:
        complete(front, **options)
    return caught.value.param


def texts(completion):
    return [choice.text for choice in completion.choices]


def streamed_texts(events, count):
    joined = [""] * count
    for event in events:
        (choice,) = event.choices
        joined[choice.index] += choice.text
    return joined


def test_a_text_or_tokens_are_completed(front, reference):
    for prompt, prompt_tokens in ((PROMPT, len(reference.encode(PROMPT))), (TOKENS, len(TOKENS))):
        completion = complete(front, prompt)
        (choice,) = completion.choices
        usage = completion.usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
            prompt_tokens,
            6,
            prompt_tokens + 6,
        )
        assert completion.id and choice.text
        assert (choice.finish_reason, choice.prompt_logprobs) == ("length", None)


def test_a_prompt_is_truncated_at_the_side_that_is_asked_for(front, reference):
    def kept(prompt, **extra):
        extra |= {"truncate_prompt_tokens": 3, "return_token_ids": True}
        completion = complete(front, prompt, extra, echo=True)
        (choice,) = completion.choices
        assert texts(completion) == texts(complete(front, choice.prompt_token_ids, echo=True))
        return choice.prompt_token_ids

    assert (kept(TOKENS), kept(TOKENS, truncation_side="right"), kept(TOKENS[:2])) == (
        TOKENS[1:],
        TOKENS[:3],
        TOKENS[:2],
    )
    start, *words = reference.encode(PROMPT)
    assert (kept(PROMPT), kept(PROMPT, truncation_side="right")) == ([start, *words[-2:]], [start, *words[:2]])


def test_logprobs_are_absent_unless_asked_for(front):
    assert complete(front, TOKENS, logprobs=None).choices[0].logprobs is None


@pytest.mark.parametrize("top", [0, 5])
def test_the_alternatives_include_the_token_itself(front, top):
    logprobs = complete(front, TOKENS, logprobs=top).choices[0].logprobs
    assert len(logprobs.token_logprobs) == 6
    assert [len(each) for each in logprobs.top_logprobs] == [max(top, 1)] * 6


def test_over_twenty_alternatives_are_refused_and_do_no_harm(front):
    assert {refused(front, logprobs=21, stream=stream) for stream in (False, True)} == {"logprobs"}
    assert complete(front).choices[0].text


@pytest.mark.parametrize("top", [0, 1])
def test_each_prompt_is_scored_on_request(front, reference, top):
    prompts = [PROMPT, "An ash"]
    choices = complete(front, prompts, extra={"prompt_logprobs": top}).choices
    assert [len(choice.prompt_logprobs) for choice in choices] == [len(reference.encode(each)) for each in prompts]


def test_no_prompt_is_scored_otherwise(front):
    assert [choice.prompt_logprobs for choice in complete(front, [PROMPT, "An ash"]).choices] == [None, None]


def test_the_whole_vocabulary_is_not_scored(front):
    assert refused(front, extra={"prompt_logprobs": -1}) == "prompt_logprobs"


def test_a_stream_adds_up_to_the_whole_reply_and_finishes_once(front):
    events = list(complete(front, stream=True))
    assert streamed_texts(events, 1) == texts(complete(front))
    assert [event.choices[0].finish_reason for event in events] == [None] * (len(events) - 1) + ["length"]
    assert events[-1].choices[0].text


PARALLEL = {"n": 3, "temperature": 1, "seed": 2, "max_tokens": 60, "logit_bias": {0: 3}}
"""The end token is likely enough for the choices to end at different times."""


def test_n_choices_differ_in_text_and_length(front):
    completion = complete(front, logprobs=0, **PARALLEL)
    assert [(choice.index, bool(choice.finish_reason)) for choice in completion.choices] == [
        (i, True) for i in range(3)
    ]
    assert len(set(texts(completion))) == 3
    assert len({len(choice.logprobs.tokens) for choice in completion.choices}) > 1


def test_n_choices_each_finish_in_one_stream(front):
    events = list(complete(front, stream=True, **PARALLEL))
    assert sorted(event.choices[0].index for event in events if event.choices[0].finish_reason) == [0, 1, 2]
    assert streamed_texts(events, 3) == texts(complete(front, **PARALLEL))


def test_stream_options_say_where_usage_goes(front):
    def usages(**options):
        return [event.usage for event in complete(front, stream=True, stream_options=options)]

    assert not any(usages())
    for continuous in (False, True):
        assert not any(usages(include_usage=False, continuous_usage_stats=continuous))
        *others, last = usages(include_usage=True, continuous_usage_stats=continuous)
        assert {bool(usage and usage.completion_tokens) for usage in others} == {continuous}
        assert last.total_tokens == last.prompt_tokens + 6
    for option in ("include_usage", "continuous_usage_stats"):
        assert {refused(front, stream_options={option: value}) for value in (None, True)} == {"stream_options"}


def test_a_batch_of_prompts_is_completed_but_not_by_beam_search(front):
    """vLLM's check also searches beams, so this server does not pass it."""
    for prompt in (PROMPT, TOKENS):
        expected = texts(complete(front, prompt)) * 2
        assert texts(complete(front, [prompt] * 2)) == expected
        assert streamed_texts(complete(front, [prompt] * 2, stream=True), 2) == expected
    assert refused(front, n=2, extra={"use_beam_search": True}) == "use_beam_search"


@pytest.mark.parametrize("top", [0, 1])
def test_an_echo_scores_the_prompt_from_its_second_token(front, reference, top):
    for prompt, echoed in ((PROMPT, PROMPT), (TOKENS, reference.decode(TOKENS))):
        completion = complete(front, prompt, echo=True, logprobs=top)
        logprobs = completion.choices[0].logprobs
        columns = (logprobs.tokens, logprobs.text_offset, logprobs.token_logprobs, logprobs.top_logprobs)
        assert completion.choices[0].text.startswith(echoed)
        assert set(map(len, columns)) == {completion.usage.total_tokens}
        assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
        assert set(map(len, logprobs.top_logprobs[1:])) <= {1, top + 1}


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": {"type": "object", "properties": {"tree": "oak"}}},
        {"regex": "(oak"},
        {"grammar": 'root ::= "a " missing'},
    ],
    ids=lambda constraint: next(iter(constraint)),
)
def test_a_broken_constraint_is_refused(front, constraint):
    assert refused(front, extra={"structured_outputs": constraint}) == "structured_outputs"

"""The HTTP API, through the official client, on the real engine."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo"}]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny.target)


@pytest.fixture(scope="module")
def oracle(tiny, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(tiny.target, dtype=torch.float32)

    def continue_text(text, count):
        ids = tokenizer.encode(text)
        for _ in range(count):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        return tokenizer.decode(ids[-count:], skip_special_tokens=True)

    return continue_text


def chat(server, messages=MESSAGES, **options):
    options = {"temperature": 0, "max_completion_tokens": 12, "extra_body": {"ignore_eos": True}} | options
    return server.openai.chat.completions.create(model="chat", messages=messages, **options)


def text(reply):
    return reply.choices[0].text


def test_a_completion_equals_transformers(server, oracle):
    reply = server.complete("Once", 20)
    assert text(reply) == oracle("Once", 20)
    assert (reply.object, reply.model, reply.choices[0].finish_reason) == ("text_completion", server.model, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (4, 20, 24)
    assert reply.system_fingerprint


def test_a_chat_uses_the_models_template(server, oracle, tokenizer):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    reply = chat(server)
    assert (reply.object, reply.choices[0].message.role) == ("chat.completion", "assistant")
    assert reply.choices[0].message.content == oracle(prompt, 12)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(tokenizer.encode(prompt)), 12)


def test_text_parts_and_the_developer_role_read_like_plain_messages(server):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    fancy = chat(server, [{"role": "developer", "content": "Hi"}, {"role": "user", "content": parts}])
    plain = chat(server, [{"role": "system", "content": "Hi"}, {"role": "user", "content": "one\ntwo"}])
    assert (fancy.choices, fancy.usage.total_tokens) == (plain.choices, plain.usage.total_tokens)


def test_a_prompt_may_be_token_ids_or_a_batch_of_one(server, tokenizer):
    ids = tokenizer.encode("Once")
    assert len({text(server.complete(prompt)) for prompt in ("Once", ["Once"], ids, [ids])}) == 1


def test_a_completion_has_sixteen_tokens_by_default(server):
    assert server.complete(max_tokens=None).usage.completion_tokens == 16


def test_characters_that_span_tokens_stream_whole(server):
    # One byte is one token, so every character past ASCII spans several.
    options = {"max_tokens": 400, "temperature": 1, "seed": 3}
    whole = text(server.complete(**options))
    assert any(ord(character) > 127 and character != "\ufffd" for character in whole)
    chunks = list(server.complete(stream=True, **options))
    assert "".join(map(text, chunks)) == whole
    assert all(map(text, chunks[:-1]))
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_a_streamed_chat_equals_the_whole_one_and_ends_with_usage(server):
    whole = chat(server)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert {(chunk.object, chunk.id, chunk.usage) for chunk in chunks} == {("chat.completion.chunk", last.id, None)}
    counts = {"prompt_tokens", "completion_tokens", "total_tokens"}
    assert (last.choices, last.usage.model_dump(include=counts)) == ([], whole.usage.model_dump(include=counts))


def test_a_benchmark_clients_stream(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "Once", "max_tokens": 30, "ignore_eos": True, "seed": 1, "cache_salt": "a"}
    response = server.http.post("/v1/completions", json=body | {"stream": True, "stream_options": options})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(set(counts))
    assert (last["choices"], last["usage"]["completion_tokens"], counts[-1]) == ([], 30, 30)


def test_a_seed_repeats_and_no_seed_does_not(server):
    def sample(**options):
        return text(server.complete(max_tokens=32, temperature=1, **options))

    assert sample(seed=7) == sample(seed=7) != sample(seed=8)
    assert sample() != sample()


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}])
def test_the_narrowest_sampling_is_greedy(server, narrow):
    assert text(server.complete(temperature=2, extra_body=narrow)) == text(server.complete())


@pytest.mark.parametrize("wrap", [str, lambda stop: ["never seen", stop]])
def test_a_stop_string_cuts_the_text(server, wrap):
    whole = text(server.complete(max_tokens=60))
    stop = next(character for character in whole[10:] if character.isascii())
    reply = server.complete(max_tokens=60, stop=wrap(stop))
    assert (text(reply), reply.choices[0].finish_reason) == (whole[: whole.index(stop)], "stop")


def test_the_end_token_stops_a_reply_unless_it_is_ignored(server):
    options = {"max_tokens": 600, "temperature": 2, "extra_body": {"ignore_eos": False}}
    seed = next(s for s in range(20) if server.complete(seed=s, **options).choices[0].finish_reason == "stop")
    assert server.complete(max_tokens=600, temperature=2, seed=seed).usage.completion_tokens == 600


def test_nulls_neutral_values_and_unknown_fields_change_nothing(server):
    nulls = dict.fromkeys(["stop", "logprobs", "top_p", "seed", "stream", "stream_options", "tools", "suffix"])
    neutral = {"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "echo": False, "response_format": {"type": "text"}}
    assert text(server.complete(extra_body=nulls | neutral | {"user": "u", "novel": [1]})) == text(server.complete())


def test_a_body_with_a_byte_order_mark_is_read(server):
    assert server.http.post("/v1/completions", content='\ufeff{"prompt": "a"}\r\n'.encode()).status_code == 200


def test_models_lists_the_name_then_the_aliases(server):
    assert [(model.id, model.max_model_len) for model in server.openai.models.list()] == [
        (server.model, 2048),
        ("chat", 2048),
    ]


def test_tokenize_and_detokenize(server, tokenizer):
    ids = tokenizer.encode("naïve 🙂")
    reply = server.http.post("/tokenize", json={"prompt": "naïve 🙂"}).json()
    assert reply == {"tokens": ids, "count": len(ids), "max_model_len": 2048, "token_strs": None}
    assert server.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "naïve 🙂"}
    count = server.http.post("/tokenize", json={"messages": MESSAGES}).json()["count"]
    assert count == chat(server).usage.prompt_tokens


def test_tokenize_counts_a_request_whatever_its_sampling(server):
    sampling = {"temperature": 0.5, "n": 2, "frequency_penalty": 1, "min_p": 0.1, "stop_token_ids": [7]}
    assert server.http.post("/tokenize", json={"prompt": "abc"} | sampling).json()["count"] == 3

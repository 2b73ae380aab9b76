from itertools import product

import pytest

TEXT = "Trees grow, årligt."
TOOL = {
    "type": "function",
    "function": {"name": "age", "description": "Counts rings.", "parameters": {"type": "object"}},
}


def tokenize(front, **body):
    return front.http.post("/tokenize", json={"model": front.model} | body).raise_for_status().json()


def expected(tokens, token_strs=None):
    return {"tokens": tokens, "count": len(tokens), "max_model_len": 2048, "token_strs": token_strs}


def tokenizer_info(front):
    return front.http.get("/tokenizer_info").raise_for_status().json()


def test_a_text_is_tokenised_with_and_without_special_tokens(front, reference):
    for special in (False, True):
        tokens = reference.encode(TEXT, add_special_tokens=special)
        assert (tokens[0] == 1) == special
        assert tokenize(front, prompt=TEXT, add_special_tokens=special) == expected(tokens)


@pytest.mark.parametrize("tools", [None, [TOOL]], ids=["plain", "tools"])
def test_a_conversation_is_tokenised_under_each_option(front, reference, tools):
    messages = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "They"}]
    endings = [(True, False), (False, False), (False, True)]
    for special, (new_message, continued) in product((False, True), endings):
        options = {"add_generation_prompt": new_message, "continue_final_message": continued, "tools": tools}
        prompt = reference.apply_chat_template(messages, tokenize=False, **options)
        reply = tokenize(front, messages=messages, add_special_tokens=special, **options)
        assert reply == expected(reference.encode(prompt, add_special_tokens=special))


def test_tokens_come_with_their_names_on_request(front, reference):
    tokens = reference.encode(TEXT)
    assert tokenize(front, prompt=TEXT, return_token_strs=True) == expected(
        tokens, reference.convert_ids_to_tokens(tokens)
    )


def test_tokens_become_their_text_again(front, reference):
    body = {"model": front.model, "tokens": reference.encode(TEXT, add_special_tokens=False)}
    assert front.http.post("/detokenize", json=body).json() == {"prompt": TEXT}


def test_the_info_names_the_class_that_transformers_loads(front, reference):
    assert tokenizer_info(front)["tokenizer_class"] == type(reference).__name__


def test_the_info_has_the_special_tokens_as_strings(front, reference):
    assert tokenizer_info(front)["eos_token"] == reference.eos_token == "<|end|>"


def test_the_infos_length_is_no_less_than_the_context(front):
    assert tokenizer_info(front)["model_max_length"] >= tokenize(front, prompt=TEXT)["max_model_len"]


def test_the_info_has_the_chat_template(front, reference):
    assert tokenizer_info(front)["chat_template"] == reference.chat_template


def test_the_model_is_listed_before_its_adapter(front):
    """vLLM gives an adapter's folder as its `root`. This server keeps that to itself."""
    cards = [(card.id, card.root, card.parent) for card in front.openai.models.list()]
    assert cards == [(front.model, front.model, None), ("tuned", "tuned", front.model)]

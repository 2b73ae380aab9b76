"""What a client finds out about a server: its routes, its models and its context."""

import openai
import pytest


def test_an_unknown_route_says_which_exist(front):
    reply = front.http.post("/chat/completions")
    message = reply.json()["error"]["message"]
    assert reply.status_code == 404
    for route in ("POST /v1/chat/completions", "POST /v1/responses", "POST /v1/messages", "GET /v1/models/{name}"):
        assert route in message
    assert "takes POST, not GET" in front.http.get("/v1/responses").json()["error"]["message"]
    assert front.http.post("/v1/messages/batches").json()["error"]["type"] == "not_found_error"


def test_each_listed_model_can_be_retrieved_by_its_name_with_slashes(front):
    cards = front.openai.models.list().data
    assert [(card.id, card.root) for card in cards] == [(front.model, front.model), ("org/chat", front.model)]
    assert [front.openai.models.retrieve(card.id) for card in cards] == cards
    assert front.http.get("/v1/models/org/chat").json() == cards[1].to_dict()
    assert [card.id for card in front.anthropic.models.list()] == [front.model, "org/chat"]
    with pytest.raises(openai.NotFoundError) as caught:
        front.openai.models.retrieve("org/other")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize("characters", [2048, 1_000_000])
def test_a_prompt_past_the_context_has_openais_code_and_words(front, characters):
    text = "x" * characters
    chat = {"messages": [{"role": "user", "content": text}], "stream": True}
    for path, body, param in (("completions", {"prompt": text}, "prompt"), ("chat/completions", chat, "messages")):
        reply = front.http.post(f"/v1/{path}", json=body)
        error = reply.json()["error"]
        assert (reply.status_code, error["code"], error["param"]) == (400, "context_length_exceeded", param)
        assert error["message"].startswith("This model's maximum context length is 2048 tokens. However, your")

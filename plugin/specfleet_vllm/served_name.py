"""Shows clients the model's served name wherever vLLM would show its folder or hub id."""

import json

from starlette.types import ASGIApp, Message, Receive, Scope, Send


class HidePath:
    """An ASGI middleware for `--middleware`. It mends the `root` in /v1/models, and the text of errors."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._replacements: dict[bytes, bytes] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._replacements is None:
            self._replacements = _rename(scope["app"].state)
        if scope["type"] == "http" and self._replacements:
            send = _hiding_in_errors(send, self._replacements)
        await self._app(scope, receive, send)


def _rename(state: object) -> dict[bytes, bytes]:
    """Changes the model's cards. Returns the served name by the folder that it hides, both as they are in JSON."""
    cards = getattr(getattr(state, "openai_serving_models", None), "base_model_paths", None)
    if not cards:
        return {}
    path = cards[0].model_path
    name = cards[0].name
    for card in cards:
        card.model_path = name
    # A hub id may be a word of any message, and one that a client has sent must come back as it was.
    return {_in_json(path): _in_json(name)} if path.startswith("/") and path != name else {}


def _hiding_in_errors(send: Send, replacements: dict[bytes, bytes]) -> Send:
    start: Message | None = None
    body = b""

    async def hiding(message: Message) -> None:
        nonlocal start, body
        if message["type"] == "http.response.start" and message["status"] >= 400:
            start = message
            return
        if start is None:
            await send(message)
            return
        body += message.get("body", b"")
        if message.get("more_body"):
            return
        for path, name in replacements.items():
            body = body.replace(path, name)
        headers = [(name, value) for name, value in start.get("headers", []) if name.lower() != b"content-length"]
        await send({**start, "headers": [*headers, (b"content-length", str(len(body)).encode())]})
        await send({**message, "body": body})

    return hiding


def _in_json(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode()

"""Counts the requests that end in an error of the server's. vLLM counts only those that fail inside its engine."""

import re
from http import HTTPStatus

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ERROR_EVENT = re.compile(rb'data: \{"error": ?\{.*"code": ?500\}|event: (error|response\.failed)\n')
"""How a stream that has begun with 200 tells of a failure: in OpenAI's chats, Anthropic's messages, and responses."""


class FailedRequests:
    """A 503 is no failure: it comes from a full queue or a drain, and another replica takes the request."""

    def __init__(self) -> None:
        self.total = 0

    def counting(self, app: ASGIApp) -> ASGIApp:
        """Returns the app, with its failures counted."""

        async def call(scope: Scope, receive: Receive, send: Send) -> None:
            failed = False

            async def watched_send(message: Message) -> None:
                nonlocal failed
                if message.get("status") == HTTPStatus.INTERNAL_SERVER_ERROR or _is_error_event(message):
                    failed = True
                await send(message)

            try:
                await app(scope, receive, watched_send)
            except Exception:
                failed = True
                raise
            finally:
                self.total += failed

        return call


def _is_error_event(message: Message) -> bool:
    return _ERROR_EVENT.match(message.get("body", b"")) is not None

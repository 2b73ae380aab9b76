"""Turns errors into the responses that OpenAI's and Anthropic's clients expect."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from specfleet_api.generation import InvalidRequest, Overloaded, PromptTooLong, RequestFailed, Unavailable
from specfleet_gateway.generator import UnknownModel

EXPECTED_ERRORS = (InvalidRequest, Overloaded, Unavailable, RequestFailed, HTTPException, ClientDisconnect)
"""Failures that the front end does not log: they are no fault of the server's code, or the engine has logged them."""
MESSAGES_PATH = "/v1/messages"
"""Anthropic's API is at this path and below it."""
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class BodyTooLarge(InvalidRequest):
    """The body is over `MAX_REQUEST_BYTES`."""


class BodyTooSlow(InvalidRequest):
    """The body has not arrived in time."""


class RateLimited(Overloaded):
    """The tenant is over its token rate."""

    def __init__(self, message: str, *, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Unauthorized(Exception):
    """The request lacks the API key."""


@dataclass(frozen=True)
class Failure:
    """What a client is told of an error."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: Mapping[str, str] | None = None

    def for_openai(self) -> dict[str, Any]:
        if self.status >= 500:
            error_type = "server_error"
        elif self.status == 429:
            error_type = "rate_limit_error"
        else:
            error_type = "invalid_request_error"
        return {"error": {"message": self.message, "type": error_type, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        # This shape has no code, so clients know a long prompt by Anthropic's words for it.
        message = f"prompt is too long: {self.message}" if self.code == PromptTooLong.CODE else self.message
        error_type = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": error_type, "message": message}}


def error_response(error: Exception, path: str = "") -> JSONResponse:
    """Returns the error in the shape of the API that `path` belongs to."""
    failure = describe(error)
    body = failure.for_anthropic() if path.startswith(MESSAGES_PATH) else failure.for_openai()
    return JSONResponse(body, failure.status, failure.headers)


def describe(error: Exception) -> Failure:
    failure = partial(Failure, message=str(error), param=error.param if isinstance(error, InvalidRequest) else None)
    match error:
        case Unauthorized():
            return failure(401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        case UnknownModel():
            return failure(404, code="model_not_found")
        case BodyTooLarge():
            return failure(413, code="request_too_large")
        case BodyTooSlow():
            return failure(408, code="request_timeout", headers={"Connection": "close"})
        case PromptTooLong():
            return failure(400, code=error.CODE)
        case InvalidRequest() | ClientDisconnect():
            return failure(400)
        case RateLimited():
            retry_after_s = max(1, math.ceil(error.retry_after_s))
            return failure(429, code="rate_limit_exceeded", headers={"Retry-After": str(retry_after_s)})
        case Overloaded():
            return failure(429, code="overloaded", headers={"Retry-After": "1"})
        case Unavailable():
            return failure(503, code="unavailable", headers={"Retry-After": "1"})
        case RequestFailed():
            return failure(500, code="request_failed")
        case HTTPException():
            return Failure(error.status_code, error.detail, headers=error.headers)
        case _:
            # uvicorn drops the connection after an unexpected error, so the client must not reuse it.
            return Failure(500, "the server failed; its log has the cause", headers={"Connection": "close"})

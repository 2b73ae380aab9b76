"""Failures as OpenAI's clients expect them."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from specfleet_api.generation import InvalidRequest, Overloaded, RequestFailed, Unavailable
from specfleet_gateway.generator import UnknownModel

EXPECTED = (InvalidRequest, Overloaded, Unavailable, RequestFailed, HTTPException, ClientDisconnect)
"""Failures that the front end does not log: they are no fault of the server's code, or the engine has logged them."""


class BodyTooLarge(InvalidRequest):
    """The body is over `MAX_REQUEST_BYTES`."""


class BodyTooSlow(InvalidRequest):
    """The body has not arrived in time."""


class Unauthorized(Exception):
    """The request lacks the API key."""


def error_response(error: Exception) -> JSONResponse:
    message, code = str(error), None
    headers: dict[str, str] = {}
    match error:
        case Unauthorized():
            status, code, headers = 401, "invalid_api_key", {"WWW-Authenticate": "Bearer"}
        case UnknownModel():
            status, code = 404, "model_not_found"
        case BodyTooLarge():
            status, code = 413, "request_too_large"
        case BodyTooSlow():
            status, code, headers = 408, "request_timeout", {"Connection": "close"}
        case InvalidRequest() | ClientDisconnect():
            status = 400
        case Overloaded():
            status, code, headers = 429, "overloaded", {"Retry-After": "1"}
        case Unavailable():
            status, code, headers = 503, "unavailable", {"Retry-After": "1"}
        case RequestFailed():
            status, code = 500, "request_failed"
        case HTTPException():
            status, message, headers = error.status_code, error.detail, dict(error.headers or {})
        case _:
            # uvicorn drops the connection after an unexpected error, so the client must not reuse it.
            status, message, headers = 500, "the server failed; its log has the cause", {"Connection": "close"}
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    param = error.param if isinstance(error, InvalidRequest) else None
    return JSONResponse({"error": {"message": message, "type": kind, "param": param, "code": code}}, status, headers)

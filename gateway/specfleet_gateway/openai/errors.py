"""Turns errors into the responses that OpenAI's clients expect."""

from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from specfleet_api.generation import InvalidRequest, Overloaded, RequestFailed, Unavailable
from specfleet_gateway.generator import UnknownModel

EXPECTED_ERRORS = (InvalidRequest, Overloaded, Unavailable, RequestFailed, HTTPException, ClientDisconnect)
"""Failures that the front end does not log: they are no fault of the server's code, or the engine has logged them."""


class BodyTooLarge(InvalidRequest):
    """The body is over `MAX_REQUEST_BYTES`."""


class BodyTooSlow(InvalidRequest):
    """The body has not arrived in time."""


class Unauthorized(Exception):
    """The request lacks the API key."""


def error_response(error: Exception) -> JSONResponse:
    match error:
        case Unauthorized():
            return _response(error, 401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        case UnknownModel():
            return _response(error, 404, code="model_not_found")
        case BodyTooLarge():
            return _response(error, 413, code="request_too_large")
        case BodyTooSlow():
            return _response(error, 408, code="request_timeout", headers={"Connection": "close"})
        case InvalidRequest() | ClientDisconnect():
            return _response(error, 400)
        case Overloaded():
            return _response(error, 429, code="overloaded", headers={"Retry-After": "1"})
        case Unavailable():
            return _response(error, 503, code="unavailable", headers={"Retry-After": "1"})
        case RequestFailed():
            return _response(error, 500, code="request_failed")
        case HTTPException():
            return _response(error.detail, error.status_code, headers=error.headers)
        case _:
            # uvicorn drops the connection after an unexpected error, so the client must not reuse it.
            return _response("the server failed; its log has the cause", 500, headers={"Connection": "close"})


def _response(
    cause: Exception | str, status: int, code: str | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    if status >= 500:
        error_type = "server_error"
    elif status == 429:
        error_type = "rate_limit_error"
    else:
        error_type = "invalid_request_error"
    param = cause.param if isinstance(cause, InvalidRequest) else None
    body = {"error": {"message": str(cause), "type": error_type, "param": param, "code": code}}
    return JSONResponse(body, status, headers)

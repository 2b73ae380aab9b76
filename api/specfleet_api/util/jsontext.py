"""Reads JSON from a client, which may be broken or nested without end."""

import json
from typing import Any

from specfleet_api.generation import MAX_JSON_DEPTH, InvalidRequest


def read_json(text: str, param: str) -> Any:
    """Parses the text, or raises `InvalidRequest` for the field `param`."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(param) from None
    except ValueError as error:
        raise InvalidRequest(param, f"{param} holds text that is not valid JSON: {error}") from None
    return shallow(value, param)


def shallow(value: Any, param: str) -> Any:
    """Returns the value, or raises `InvalidRequest` if it is nested more than `MAX_JSON_DEPTH` deep."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [child for children in nested for child in children]
        if not level:
            return value
    raise _too_deep(param)


def _too_deep(param: str) -> InvalidRequest:
    return InvalidRequest(param, f"{param} is nested more than {MAX_JSON_DEPTH} levels deep")

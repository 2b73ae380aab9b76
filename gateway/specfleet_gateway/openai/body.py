"""Parses and validates the JSON body of any route."""

import json
from typing import Any, ClassVar, Self

from pydantic import ValidationError

from specfleet_api.generation import MAX_MESSAGE_PARTS, InvalidRequest
from specfleet_gateway.openai.fields import StrictModel
from specfleet_gateway.openai.unsupported import NEUTRAL_VALUES, NeutralValues, refuse_unsupported


def read_object(raw: bytes) -> dict[str, Any]:
    try:
        data = json.loads(raw)
    except RecursionError:
        raise InvalidRequest("body", "the body is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest("body", f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise InvalidRequest("body", "the body must be a JSON object")
    return data


class Body(StrictModel):
    """The body of any POST route."""

    neutral_values: ClassVar[NeutralValues] = NEUTRAL_VALUES
    """Parameters that the route refuses unless it has the field, with the values that ask for nothing."""

    model: str = ""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        return cls.from_object(read_object(raw))

    @classmethod
    def from_object(cls, data: dict[str, Any]) -> Self:
        """Raises `InvalidRequest`, naming the first field that is wrong."""
        refuse_unsupported(data, cls.model_fields, cls.neutral_values)
        _check_message_count(data.get("messages"))
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _first_problem(error) from None


def _first_problem(error: ValidationError) -> InvalidRequest:
    """Words pydantic's first complaint as `messages[0].role: <rule>, not <value>`."""
    problem = error.errors()[0]
    field, *rest = problem["loc"]
    path = str(field) + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in rest)
    message = f"{path}: {problem['msg'].removeprefix('Value error, ')}"
    if problem["type"] not in ("missing", "value_error"):
        message += f", not {problem['input']!r:.80}"
    return InvalidRequest(str(field), message)


def _check_message_count(messages: Any) -> None:
    """Refuses too many messages before validation, which runs on the event loop and takes time for each object."""
    if not isinstance(messages, list):
        return
    count = len(messages)
    for message in messages:
        if isinstance(message, dict):
            for parts in (message.get("content"), message.get("tool_calls")):
                if isinstance(parts, list):
                    count += len(parts)
    if count > MAX_MESSAGE_PARTS:
        raise InvalidRequest("messages", f"messages has {count} messages and parts; the limit is {MAX_MESSAGE_PARTS}")

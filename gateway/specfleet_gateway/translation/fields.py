"""Field types for bodies that are made of typed blocks."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, PlainValidator

from specfleet_api.generation import MAX_MESSAGE_PARTS
from specfleet_api.util.jsontext import shallow
from specfleet_gateway.openai.choices import Json
from specfleet_gateway.openai.fields import check_unicode


def _check_json(value: Json) -> Json:
    check_unicode(json.dumps(shallow(value, "the object"), ensure_ascii=False, allow_nan=False))
    return value


JsonObject = Annotated[Json, AfterValidator(_check_json)]
"""An object of any shape that can be written again as JSON in UTF-8."""


def by_type(models: Mapping[str, type[BaseModel]], default: str = "") -> PlainValidator:
    """Validates an object with the model that its `type` names, and refuses any other type by name."""

    def validate(data: Any) -> BaseModel:
        if not isinstance(data, dict):
            raise ValueError("must be an object")
        kind = data.get("type") or default
        if isinstance(kind, str) and kind in models:
            return models[kind].model_validate(data)
        problem = f"the type {kind!r:.80} is not supported" if kind else "the type is missing"
        raise ValueError(f"{problem}; use {' or '.join(models)}")

    return PlainValidator(validate)


def or_text(make_item: Callable[[str], Json]) -> BeforeValidator:
    """Lets a string stand for a list with one item."""
    return BeforeValidator(lambda value: [make_item(check_unicode(value))] if isinstance(value, str) else value)


def check_part_count(items: Any) -> Any:
    """Refuses too many items, with all that they nest, before validation takes time for each."""
    count = 0
    lists = [items]
    while lists:
        listed = lists.pop()
        if not isinstance(listed, list):
            continue
        count += len(listed)
        if count > MAX_MESSAGE_PARTS:
            raise ValueError(f"has over {MAX_MESSAGE_PARTS} messages and parts")
        lists += (
            item.get(key) for item in listed if isinstance(item, dict) for key in ("content", "output", "summary")
        )
    return items

"""Converts arguments that a model writes in another notation to JSON."""

import json
import re
from typing import Any

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Templates write these where they print a value without `tojson`, so models do too."""
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_MAX_SUBSCHEMAS = 256
_BARE_KEY = re.compile(r"([{,])\s*+([^{}\[\],:\"]++):")
_PYTHON_WORD = re.compile(r"(?<=[:,\[])\s*+(True|False|None)(?=\s*[,\]}])")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def parameter_types(schema: dict[str, Any], key: str) -> set[str]:
    """Returns the JSON types that a tool's schema allows for a parameter. It is empty if the schema does not say."""
    properties = schema.get("properties")
    pending = [properties.get(key)] if isinstance(properties, dict) else []
    types: set[str] = set()
    for _ in range(_MAX_SUBSCHEMAS):  # References may form a cycle.
        if not pending:
            break
        node = pending.pop()
        if not isinstance(node, dict):
            continue
        declared = [node.get("type"), *_listed(node, "type")]
        types.update("number" if name == "integer" else name for name in declared if isinstance(name, str))
        types.update(map(_type_name, [node["const"]] if "const" in node else _listed(node, "enum")))
        pending += (*_listed(node, "anyOf"), *_listed(node, "oneOf"), *_listed(node, "allOf"))
        pending.append(_follow(schema, node.get("$ref")))
    return types


def typed_value(text: str, types: set[str]) -> str:
    """Returns the JSON for a value that has no quotes. It is a string unless it spells one of the other `types`."""
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        name = _type_name(json.loads(literal, parse_constant=int))  # `int` refuses NaN and Infinity, as JSON does.
    except (ValueError, RecursionError):
        return to_json(text)
    return literal if name != "string" and (name in types or not types) else to_json(text)


def requote(text: str, quote: str) -> str:
    """Returns the JSON for an object with bare keys, whose strings are between two of `quote`."""
    if quote not in text and _is_json(text):
        return text
    pieces = text.split(quote)  # Punctuation and strings alternate.
    return "".join(to_json(piece) if index % 2 else _quote_keys(piece) for index, piece in enumerate(pieces))


def _quote_keys(text: str) -> str:
    text = _BARE_KEY.sub(lambda found: f"{found[1]}{to_json(found[2].strip())}:", text)
    return _PYTHON_WORD.sub(lambda found: _PYTHON_WORDS[found[1]], text)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value[:_MAX_SUBSCHEMAS] if isinstance(value, list) else []


def _follow(root: dict[str, Any], reference: object) -> object:
    """Returns what a local `$ref` points to, or None."""
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    node: object = root
    for name in reference.split("/")[1:]:
        node = node.get(name) if isinstance(node, dict) else None
    return node

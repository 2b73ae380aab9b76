"""Rewrites the keywords that pydantic and zod generate, and llguidance lacks, with keywords that it has.

A rewritten schema admits nothing that the original forbids. What cannot be rewritten stays, for llguidance to refuse.
"""

import json
from itertools import combinations
from typing import Any

from specfleet_api.generation import MAX_SCHEMA_CHARS, InvalidRequest
from specfleet_engine.sampling.lookahead import split_lookaheads

Schema = dict[str, Any]

_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_KEYWORDS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
"""Keywords whose value is a schema, or a list of them."""
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment")

_NATIVE_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_HEX = "[0-9a-fA-F]"
_BASE64 = "^({0}{{4}})*({0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?$"


def _uuid(version: str) -> str:
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"


_FORMAT_PATTERNS = {
    **{f"uuid{version}": _uuid(version) for version in "1345678"},
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
    "fraction": "^-?[0-9]+(/[1-9][0-9]*)?$",
}
_FORMAT_SCHEMAS: dict[str, Schema] = {
    **{name: {"pattern": pattern} for name, pattern in _FORMAT_PATTERNS.items()},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "idn-email": {"format": "email"},
    "name-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "iri": {"format": "uri"},
    "url": {"format": "uri"},
    "multi-host-uri": {"format": "uri"},
}
"""What other formats require. Any that is not listed, such as `password`, only annotates, as JSON Schema has it."""

_MAX_SET_VALUES = 8
"""An array of unique values from an enum this small becomes an enum of its 2^n subsets."""
_MAX_ADDED_CHARS = 4 * MAX_SCHEMA_CHARS


def rewrite_schema(schema: Schema) -> Schema:
    """Returns a rewritten copy. Every subschema keeps its place, so that references stay valid."""
    rewritten: Schema = _Rewriter(schema).rewrite(schema)
    return rewritten


def checked_regex(pattern: str) -> str:
    """Refuses a pattern that ends in a lone backslash, which llguidance would drop without a word."""
    backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if backslashes % 2:
        raise InvalidRequest("schema", f"the regular expression {pattern!a:.80} ends in a lone backslash")
    return pattern


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._added_chars = 0

    def rewrite(self, original: Any) -> Any:
        if isinstance(original, list):
            return list(map(self.rewrite, original))
        if not isinstance(original, dict):
            return original
        schema = dict(original)
        for keyword, value in original.items():
            if keyword in _SCHEMA_KEYWORDS:
                schema[keyword] = self.rewrite(value)
            elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                names = map(checked_regex, value) if keyword == "patternProperties" else value
                schema[keyword] = {name: self.rewrite(value[name]) for name in names}
        rules = {
            "format": _format,
            "not": _not,
            "pattern": _pattern,
            "propertyNames": self._names,
            "uniqueItems": self._unique_items,
        }
        for keyword, rule in rules.items():
            replacement = rule(original) if keyword in original else None
            if replacement is not None and isinstance(schema.get("allOf", []), list):
                del schema[keyword]
                if replacement is not True:
                    self._count(replacement)
                    schema["allOf"] = [*schema.get("allOf", []), replacement]
        return schema

    # A rule returns the schema that replaces its keyword: True if that constrains nothing, and None to keep it.

    def _names(self, schema: Schema) -> Schema | bool | None:
        names = self._resolve(schema["propertyNames"])
        if names.get("type") == "string":
            del names["type"]
        if not names:
            return True
        listed = [names["const"]] if "const" in names else names.get("enum")
        if len(names) == 1 and isinstance(listed, list) and all(isinstance(name, str) for name in listed):
            return {"properties": dict.fromkeys(listed, True), "additionalProperties": False}
        pattern = _name_pattern(names)
        return None if pattern is None else {"patternProperties": {pattern: True}, "additionalProperties": False}

    def _unique_items(self, schema: Schema) -> Schema | bool | None:
        if schema["uniqueItems"] is False or schema.get("maxItems") in (0, 1):
            return True
        values = self._resolve(schema.get("items", True)).get("enum")
        if not isinstance(values, list) or len(values) > _MAX_SET_VALUES or "prefixItems" in schema:
            return None
        distinct = [value for index, value in enumerate(values) if value not in values[:index]]
        return {"enum": [list(subset) for size in range(len(distinct) + 1) for subset in combinations(distinct, size)]}

    def _resolve(self, schema: Any) -> Schema:
        """Returns a schema's constraints, after following it if it is only a local reference."""
        constraints = _constraints(schema)
        reference = constraints.get("$ref")
        if len(constraints) > 1 or not (isinstance(reference, str) and reference.startswith("#/")):
            return constraints
        target: Any = self._root
        for name in reference.split("/")[1:]:
            target = target.get(name) if isinstance(target, dict) else None
        return _constraints(target)

    def _count(self, added: Schema | bool) -> None:
        """Bounds the growth, since many references may lead to one long enum."""
        self._added_chars += len(json.dumps(added))
        if self._added_chars > _MAX_ADDED_CHARS:
            raise InvalidRequest(
                "schema", "the schema has too many or too large propertyNames, uniqueItems and formats"
            )


def _constraints(schema: Any) -> Schema:
    if not isinstance(schema, dict):
        return {} if schema is True else {"not": {}}
    return {keyword: value for keyword, value in schema.items() if keyword not in _ANNOTATIONS}


def _format(schema: Schema) -> Schema | bool | None:
    name = schema["format"]
    if not isinstance(name, str) or name in _NATIVE_FORMATS:
        return None
    return _FORMAT_SCHEMAS.get(name, True)


def _pattern(schema: Schema) -> Schema | None:
    parts = split_lookaheads(checked_regex(schema["pattern"])) if isinstance(schema["pattern"], str) else []
    return {"allOf": [{"pattern": part} for part in parts]} if len(parts) > 1 else None


def _not(schema: Schema) -> bool | None:
    return None if _constraints(schema["not"]) else False


def _name_pattern(names: Schema) -> str | None:
    """Returns one pattern for all that the schema asks of a property's name, or None if there is no such."""
    match names:
        case {"pattern": str(pattern), **rest} if rest.keys() <= {"format"}:  # zod writes a format as both
            return checked_regex(pattern)
        case {"format": str(name), **rest} if not rest:
            return _uuid(_HEX) if name == "uuid" else _FORMAT_PATTERNS.get(name)
    if names.keys() <= {"minLength", "maxLength"} and all(type(length) is int for length in names.values()):
        return f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None

"""Checks of a JSON value, which combine into one for a whole document."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Check: TypeAlias = Callable[[str, Any], Iterator[str]]
"""Takes a field's path and value, and yields what is wrong with it."""


@dataclass(frozen=True)
class Value:
    passes: Callable[[Any], bool]
    complaint: str

    def __call__(self, path: str, value: Any) -> Iterator[str]:
        if not self.passes(value):
            yield f"{path}: {json.dumps(value, ensure_ascii=False):.120} {self.complaint}"


TEXT = Value(lambda value: isinstance(value, str), "must be a string; put it in quotes")
_MAP = Value(lambda value: isinstance(value, dict), "must be a map")
_LIST = Value(lambda value: isinstance(value, list), "must be a list")


def all_of(*checks: Check) -> Check:
    """Stops at the first that fails, so that each may rely on those before it."""
    return lambda path, value: iter(next(filter(None, (list(check(path, value)) for check in checks)), []))


def object_of(fields: Mapping[str, Check], remedies: Mapping[str, str]) -> Check:
    """Any other field is refused, with its remedy if it has one."""

    def check(path: str, value: Any) -> Iterator[str]:
        for field, given in value.items():
            if field in fields:
                yield from fields[field](f"{path}.{field}", given)
            else:
                yield f"{path}.{field} may not be set; {remedies.get(field) or 'allowed here: ' + ', '.join(fields)}"

    return all_of(_MAP, check)


def map_of(keys: Check) -> Check:
    def check(path: str, value: Any) -> Iterator[str]:
        for key, given in value.items():
            yield from keys(path, key)
            yield from TEXT(f"{path}.{key}", given)

    return all_of(_MAP, check)


def list_of(items: Check, key: str | None = None, default: str | None = None) -> Check:
    def each(path: str, value: Any) -> Iterator[str]:
        for index, item in enumerate(value):
            yield from items(f"{path}[{index}]", item)

    def named_once(path: str, value: Any) -> Iterator[str]:
        names = [item.get(key, default) for item in value] if key else []
        if None in names or len(set(names)) < len(names):
            yield f"{path}: each entry needs a {key} of its own"

    return all_of(_LIST, each, named_once)

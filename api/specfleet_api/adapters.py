"""LoRA adapters, as flags, the resource and `Control` name them."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum

from specfleet_store.weights.url import is_url

ADAPTERS_ENV = "SPECFLEET_ADAPTERS"
"""Holds `to_json()` of the adapters to start with, in place of `--adapter`. A pod reads it from its ConfigMap."""
MAX_ADAPTERS = 64
NAME_PATTERN = r"[A-Za-z0-9][-A-Za-z0-9._:/]{0,127}"
NAME_RULE = "up to 128 letters, digits, '-', '_', '.', ':' and '/', starting with a letter or a digit"
DEFAULT_SLOTS = 4
DEFAULT_MAX_RANK = 64


class AdapterState(StrEnum):
    """The label `state` of `specfleet_adapter_info`."""

    LOADED = "loaded"
    LOADING = "loading"
    RETRYING = "retrying"
    """It has failed for a cause that may pass, such as an outage of the hub."""
    FAILED = "failed"


@dataclass(frozen=True)
class AdapterChoice:
    """Where an adapter comes from, and the name that requests give for it. A malformed one raises `ValueError`."""

    name: str
    model: str
    """A hub id, a folder, or an s3:// or oci:// URL."""
    revision: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(NAME_PATTERN, self.name)):
            raise ValueError(f"{self.name!r:.140} cannot be an adapter's name, which has {NAME_RULE}")
        if not (isinstance(self.model, str) and self.model):
            raise ValueError(f"adapter {self.name} needs a hub id or a folder, not {self.model!r:.80}")
        if not isinstance(self.revision, str | None):
            raise ValueError(f"the revision of adapter {self.name} must be a string, not {self.revision!r:.80}")

    @classmethod
    def of(cls, name: str, source: str | os.PathLike[str]) -> "AdapterChoice":
        """`source` is a folder, a URL, a hub id, or HUB_ID@REVISION. The first two may hold an @ of their own."""
        model = os.fspath(source) if isinstance(source, os.PathLike) else source
        if isinstance(source, str) and not source.startswith(("/", ".", "~")) and not is_url(source):
            model, _, revision = source.partition("@")
            return cls(name, model, revision or None)
        return cls(name, model)

    @classmethod
    def parse(cls, text: str) -> "AdapterChoice":
        """Reads the value of `--adapter`, which `str` writes."""
        name, equals, source = text.partition("=")
        if not equals:
            raise ValueError(f"write NAME=MODEL, such as sql=org/sql-lora, not {text!r:.80}")
        return cls.of(name, source)

    def __str__(self) -> str:
        return f"{self.name}={self.model}" + (f"@{self.revision}" if self.revision else "")


def checked_choices(given: object) -> tuple[AdapterChoice, ...]:
    """Reads a mapping from names to sources, or a list of choices or of NAME=MODEL. Raises `ValueError`."""
    if isinstance(given, Mapping):
        given = [AdapterChoice.of(name, source) for name, source in given.items()]
    if not (isinstance(given, list | tuple) and all(isinstance(each, str | AdapterChoice) for each in given)):
        raise ValueError(f"give each adapter a name, as in {{'sql': 'org/sql-lora'}}, not {given!r:.80}")
    if len(given) > MAX_ADAPTERS:
        raise ValueError(f"there may be at most {MAX_ADAPTERS} adapters, not {len(given)}")
    by_name: dict[str, AdapterChoice] = {}
    for each in given:
        choice = AdapterChoice.parse(each) if isinstance(each, str) else each
        if choice.name in by_name:
            raise ValueError(f"two adapters are named {choice.name}")
        by_name[choice.name] = choice
    return tuple(by_name.values())


def to_json(choices: Iterable[AdapterChoice], required: Collection[str] = ()) -> str:
    """A server that starts with this list does not start unless the adapters named in `required` load."""
    entries = [asdict(choice) | ({"required": True} if choice.name in required else {}) for choice in choices]
    return json.dumps(entries, ensure_ascii=False)


def required_names(text: str) -> set[str]:
    """Reads `required` from a list that `from_json` accepts."""
    return {each["name"] for each in json.loads(text) if each.get("required")}


def from_json(text: str) -> tuple[AdapterChoice, ...]:
    """Unknown keys are ignored, so that an older engine can start under a newer operator. Raises `ValueError`."""
    try:
        choices = [AdapterChoice(each["name"], each["model"], each.get("revision")) for each in json.loads(text)]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f'{text!r:.80} is not a list such as [{{"name": "sql", "model": "org/sql-lora"}}]') from error
    return checked_choices(choices)


def adapted_fingerprint(fingerprint: str, digest: str) -> str:
    """The fingerprint of a model with the adapter whose weights have this digest, or with none if that is empty."""
    if not (fingerprint and digest):
        return fingerprint
    return hashlib.sha256(f"{fingerprint}+{digest}".encode()).hexdigest()[:16]

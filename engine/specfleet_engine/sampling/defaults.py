"""The sampling that a model's makers recommend."""

import logging
from pathlib import Path
from typing import Any

from specfleet_api.generation import MODEL_DEFAULTS, InvalidRequest, Sampling
from specfleet_engine.checkpoint.hub import read_json

log = logging.getLogger(__name__)


def read_defaults(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    given, defaults = read_json(path) if path.exists() else {}, {}
    for name in (name for name in MODEL_DEFAULTS if given.get(name) is not None):
        try:
            if type(given[name]) not in ((int,) if name == "top_k" else (int, float)):
                raise InvalidRequest(name, f"{name} cannot be {given[name]!r:.80}")
            Sampling(**{name: given[name]})
            defaults[name] = given[name]
        except (InvalidRequest, OverflowError) as error:
            log.warning("A default in %s is not used: %s.", path, error)
    return defaults

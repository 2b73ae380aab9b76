"""Reads the default sampling parameters in a model's generation_config.json."""

import logging
from pathlib import Path
from typing import Any

from specfleet_api.generation import MODEL_DEFAULTS, InvalidRequest, Sampling
from specfleet_engine.checkpoint.hub import read_json

log = logging.getLogger(__name__)


def read_defaults(folder: Path) -> dict[str, Any]:
    """Returns the defaults by name. One that a request could not have is left out with a warning."""
    path = folder / "generation_config.json"
    given = read_json(path) if path.exists() else {}
    defaults = {}
    for name in MODEL_DEFAULTS:
        value = given.get(name)
        if value is None:
            continue
        try:
            if type(value) not in ((int,) if name == "top_k" else (int, float)):
                raise InvalidRequest(name, f"{name} cannot be {value!r:.80}")
            Sampling(**{name: value})  # This checks the range.
            defaults[name] = value
        except (InvalidRequest, OverflowError) as error:
            log.warning("A default in %s is not used: %s.", path, error)
    return defaults

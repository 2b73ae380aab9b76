"""Says which extra to install, before an import would fail."""

from collections.abc import Collection
from importlib.util import find_spec

BENCH = ("aiohttp", "jinja2", "matplotlib", "numpy")
"""The modules of the `bench` extra."""


def require(who: str, extra: str, modules: Collection[str], error: type[Exception]) -> None:
    """Raises `error` if any of the modules that the command `who` needs is not installed. It imports none."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise error(lacking(who, ", ".join(missing), extra))


def lacking(who: str, what: str | None, extra: str) -> str:
    """Words the error for a missing dependency, with the command that installs its extra."""
    return f"{who} needs {what}; run: pip install 'specfleet[{extra}]'"

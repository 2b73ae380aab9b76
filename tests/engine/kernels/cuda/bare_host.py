"""Imitates the host that `make gpu-check` must run on: one with only torch, triton, transformers and pytest."""

import builtins
import os
import subprocess
import sysconfig
import venv
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

INSTALLED = ("torch", "triton", "transformers", "pytest")
_NOT_ON_EVERY_HOST = {"pydantic"}
"""Only some versions of typer, which is there for the command line of transformers, bring it in."""
_ROOT = Path(__file__).parents[4]
_OUR_PACKAGES = ("specfleet_", "tests.", "benchmarks.")


def allowed_distributions():
    """The names of the installed packages, and of all that their metadata requires."""
    seen = set()
    pending = [(name, "") for name in INSTALLED]
    while pending:
        name, extra = pending.pop()
        if (name, extra) in seen or name in _NOT_ON_EVERY_HOST:
            continue
        seen.add((name, extra))
        for requirement in map(Requirement, metadata.requires(name) or []):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                pending += [(canonicalize_name(requirement.name), wanted) for wanted in ("", *requirement.extras)]
    return {name for name, _ in seen}


class BareHost:
    """A virtual environment that holds links to the allowed packages and nothing else, not even specfleet."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self._python = folder / "bin/python"
        site_packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)}))
        for distribution in map(metadata.distribution, allowed_distributions()):
            records = distribution.read_text("RECORD").splitlines()
            for entry in {record.partition(",")[0].partition("/")[0] for record in records} - {"..", "__pycache__"}:
                if not (site_packages / entry).exists():  # several distributions may share a namespace package
                    (site_packages / entry).symlink_to(distribution.locate_file(entry))

    def python(self, *arguments):
        """Runs Python in the repository, with the import path that `make gpu-check` sets."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        environment["PYTHONPATH"] = "api:engine:plugin:."
        return subprocess.run([self._python, *arguments], cwd=_ROOT, env=environment, capture_output=True, text=True)


@contextmanager
def recorded_imports():
    """Yields a set that gains every import statement which our own code runs, even of a module that is loaded."""
    statements = set()
    original = builtins.__import__

    def record(name, globals=None, locals=None, fromlist=(), level=0):
        importer = globals or {}
        # C extensions import on behalf of whichever frame called them, and pass a list where a statement has a tuple.
        if str(importer.get("__name__")).startswith(_OUR_PACKAGES) and not isinstance(fromlist, list):
            statements.add(f"from {name} import {', '.join(fromlist)}" if fromlist else f"import {name}")
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = record
    try:
        yield statements
    finally:
        builtins.__import__ = original

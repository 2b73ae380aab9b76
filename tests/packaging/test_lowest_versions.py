"""Runs tests of each part with the lowest version that pyproject.toml allows of every dependency.

torch is the exception: its wheels take gigabytes, so the installed one stays.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.paths import ROOT

pytestmark = pytest.mark.full

BORROWED = ["torch", "triton", "hypothesis", "openai", "pytest", "pytest-asyncio", "pytest-timeout"]
"""Linked from this environment. The rest of it stays out, since old releases react to packages that they find."""
TESTS = [
    "tests/packaging/lowest_checks.py",
    "tests/engine/tokenizer/test_loader.py",
    "tests/engine/checkpoint/test_hub.py",
    "tests/engine/checkpoint/test_damaged_weights.py",
    "tests/engine/models/test_families.py",
]


def floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    found = {}
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            name = canonicalize_name(requirement.name)
            if name not in ("specfleet", "torch"):
                (floor,) = (Version(each.version) for each in requirement.specifier if each.operator == ">=")
                assert found.setdefault(name, floor) == floor, f"{name} has two floors, and only one can be tested"
    return found


def run(command):
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # The tests start many processes.
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


def borrow(name, site):
    """Links an installed package and those that it needs into `site`, unless they are there."""
    if any(distributions(name=name, path=[str(site)])):
        return
    package = distribution(name)
    for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(package.locate_file(top))
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            borrow(requirement.name, site)


def test_the_lowest_versions_that_are_allowed_work(tmp_path):
    lowest = floors()
    venv.create(tmp_path, symlinks=True)
    python = tmp_path / "bin/python"
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path}))
    install = [
        sys.executable,
        "-m",
        "pip",
        f"--python={python}",
        "install",
        "-q",
        "--no-compile",
        "--only-binary=:all:",
    ]
    run([*install, *(f"{name}=={floor}" for name, floor in lowest.items())])
    installed = {canonicalize_name(each.name): Version(each.version) for each in distributions(path=[str(site)])}
    assert lowest.items() <= installed.items()
    for name in BORROWED:
        borrow(name, site)
    roots = [str(ROOT / root) for root in ("api", "gateway", "engine", "operator", "plugin", "cli")]
    (site / "specfleet.pth").write_text("\n".join(roots))

    command = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not slow and not full"]
    run([*command, *TESTS])

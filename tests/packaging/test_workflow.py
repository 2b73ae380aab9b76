import os
import subprocess

import pytest
import rattler

from specfleet_cli.cluster.tools import CHANNEL
from specfleet_cli.third_party.cache import user_cache
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow


async def test_actionlint_accepts_the_workflows(tmp_path):
    gateway = rattler.Gateway(cache_dir=user_cache() / "specfleet/conda/repodata")
    packages = ["actionlint", "shellcheck"]
    records = await rattler.solve([CHANNEL], packages, gateway, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, tmp_path, cache_dir=user_cache() / "specfleet/conda/packages", show_progress=False)
    workflows = sorted((ROOT / ".github/workflows").iterdir())
    assert workflows
    env = {"PATH": f"{tmp_path / 'bin'}:{os.defpath}"}
    done = subprocess.run(["actionlint", *workflows], env=env, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")

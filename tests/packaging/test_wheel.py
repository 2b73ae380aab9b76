import subprocess
import sys
import zipfile

import pytest

from tests.support.dockerfile_replay import copy_context

pytestmark = pytest.mark.slow


def test_a_wheel_built_from_the_source_archive_holds_every_file_and_warns_of_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")  # the images' test builds the kernels
    source = copy_context(tmp_path / "source")
    done = subprocess.run([sys.executable, "-m", "build"], cwd=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "would be ignored" not in done.stdout + done.stderr

    def files(folder):
        return [path for path in (source / folder).rglob("*") if path.is_file()]

    bundled = [path for folder in ("charts", "crds", "examples") for path in files(folder)]
    expected = {f"specfleet_cli/bundled/{path.relative_to(source)}": path for path in bundled}
    for root in ("api", "gateway", "engine", "operator", "cli"):
        packaged = (path for path in files(f"{root}/specfleet_{root}") if "csrc" not in path.parts)
        expected |= {str(path.relative_to(source / root)): path for path in packaged}
    for package in ("specfleet_store", "specfleet_vllm"):
        expected |= {str(path.relative_to(source / "plugin")): path for path in files(f"plugin/{package}")}
    assert "specfleet_cli/bundled/examples/gitops/kustomize/base/chat.yaml" in expected
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected.keys()
        assert [name for name, path in expected.items() if wheel.read(name) != path.read_bytes()] == []

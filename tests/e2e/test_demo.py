"""How the demo ends early. Its whole run takes minutes, and is `make demo`."""

import io
import os
import signal
import tempfile

import pytest
import yaml
from rich.console import Console

from specfleet_cli.demo import stages
from specfleet_cli.demo.screen import Screen
from specfleet_cli.demo.watcher import DemoError
from tests.support.cli import eventually, processes_of, start


@pytest.mark.slow
@pytest.mark.full
def test_a_stage_that_fails_names_the_cause_and_leaves_only_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "empty").mkdir()
    example = yaml.safe_load(stages.EXAMPLE.read_text())
    example["spec"] |= {"target": {"model": str(tmp_path / "empty")}, "draft": None}
    (tmp_path / "broken.yaml").write_text(yaml.safe_dump(example))
    with pytest.raises(DemoError, match=r"Stalled.*config\.json"):
        stages.run(Screen(Console(file=io.StringIO())), tmp_path / "broken.yaml")
    [folder] = tmp_path.glob("specfleet-demo-*")
    assert not processes_of(folder)
    assert [path.name for path in folder.glob("[!.]*")] == ["logs"]


@pytest.mark.slow
@pytest.mark.full  # It downloads the demo's real models.
def test_ctrl_c_while_the_engine_loads_leaves_nothing(tmp_path):
    with start("demo", env={**os.environ, "TMPDIR": str(tmp_path)}) as demo:
        try:
            shown = ""
            while "demo created" not in shown:
                line = demo.stdout.readline()
                assert line, shown
                shown += line
            [folder] = tmp_path.glob("specfleet-demo-*")
            eventually(lambda: any("serve" in (process.info["cmdline"] or []) for process in processes_of(folder)))
        finally:
            demo.send_signal(signal.SIGINT)
        rest = demo.stdout.read()
    assert "\x1b" not in shown
    assert (demo.returncode, rest.splitlines()[-1]) == (130, "Interrupted.")
    assert not processes_of(folder)
    assert not folder.exists()

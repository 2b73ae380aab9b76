"""`specfleet learn` as a Job runs it."""

import json
import signal

import pytest

from specfleet_api.learning import RoundReport
from specfleet_store.samples import write_samples
from tests.support.cli import start
from tests.support.hub import MODEL, Hub
from tests.support.replies import greedy_samples


def finish(process):
    output, _ = process.communicate()
    assert "Traceback" not in output
    return process.returncode, output


@pytest.mark.full
def test_sigterm_fails_the_command_and_the_next_one_resumes_and_reports(tiny, store, few_prompts, tmp_path):
    write_samples(store, few_prompts[0], greedy_samples(tiny.target, 600), captured_at=2000)
    report = tmp_path / "termination-log"
    report.touch()
    inode = report.stat().st_ino
    args = ["learn", store.root, f"--draft={tiny.useless_draft}", f"--out={tmp_path / 'v1'}", f"--report={report}"]
    process = start(*args, "--device=cpu")
    assert any(line.startswith("Step 1 of") for line in process.stdout)
    process.terminate()
    status, output = finish(process)
    assert status == 128 + signal.SIGTERM
    assert output.endswith("the same command resumes\n")

    status, output = finish(start(*args, "--device=cpu", "--reuse"))
    assert status == 0
    assert "Resuming after step" in output
    assert RoundReport(**json.loads(report.read_text())).trained_tokens > 9000
    assert report.stat().st_ino == inode


@pytest.mark.full
def test_a_draft_comes_from_the_hub_and_an_error_is_the_last_line(tiny, tmp_path, monkeypatch):
    with Hub(tiny.draft) as hub:
        hub.flowing.set()
        for name, value in hub.environment(tmp_path / "cache").items():
            monkeypatch.setenv(name, value)
        status, output = finish(start("learn", tmp_path / "empty", f"--draft={MODEL}", f"--out={tmp_path / 'v1'}"))
    assert "model.safetensors" in hub.sent
    assert status == 78
    assert output.splitlines()[-1].startswith("error: too little data")

"""`specfleet demo --runtime vllm`, from start to end. It needs 8 GB of memory."""

import os
import signal

import pytest
import yaml

from specfleet_cli.demo.stages import VLLM_EXAMPLE
from tests.support.cli import processes_of, start

SPEC = yaml.safe_load(VLLM_EXAMPLE.read_text())["spec"]
MODELS = (SPEC["target"]["model"], SPEC["draft"]["model"])
pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.timeout(2400), pytest.mark.vllm(*MODELS)]


def test_the_demo_reaches_its_end_and_leaves_nothing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")  # vLLM's Unix sockets go here, so the path must be short.
    with start("demo", "--runtime=vllm", env={**os.environ, "TMPDIR": str(folder)}) as demo:
        try:
            shown = demo.stdout.read()
            demo.wait()
        finally:
            demo.send_signal(signal.SIGINT)  # After a timeout, this takes the cluster down.
    print(shown)
    assert demo.returncode == 0
    assert "Done in" in shown
    assert not processes_of(folder)
    assert not list(folder.glob("specfleet-demo-*"))

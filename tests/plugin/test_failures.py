"""The last line of a failed start, and what the operator makes of it."""

import logging
import subprocess
import sys

import httpx
import pydantic
import pytest

from specfleet_operator.causes import Cause, Setback
from specfleet_operator.observe.failures import container_failure
from specfleet_vllm import failures
from specfleet_vllm.failures import EXIT_CANNOT_START, EXIT_CRASH, diagnose, explain, note

SEE_ABOVE = RuntimeError("Engine core initialization failed. See root cause above. Failed core proc(s): {}")


@pytest.fixture
def notes(tmp_path):
    path = tmp_path / "notes"
    path.touch()
    return path


def seen_by_operator(exit_status, log):
    ended = {"exitCode": exit_status, "message": log}
    pod = {"metadata": {}, "status": {"containerStatuses": [{"name": "engine", "state": {"terminated": ended}}]}}
    return container_failure(pod, "")[0]


def caused_by(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "words",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB.",
        "HIP out of memory.",
        "Free memory on device cuda:0 (3.1/79.2 GiB) on startup is less than desired GPU memory utilization",
        "No available memory for the cache blocks.",
        "16 GiB KV cache is needed, which is larger than the available KV cache memory (2 GiB).",
        "Cannot auto-fit max_model_len: not enough GPU memory available to serve even a single token.",
        "Available memory on node 0 (3/23 GiB) on startup is less than requested memory for kv",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 99 bytes.",
    ],
)
def test_a_childs_lack_of_memory_stalls_the_resource(notes, words):
    note(RuntimeError(words), notes)
    failure = diagnose(SEE_ABOVE, notes)
    cause = seen_by_operator(failure.exit_status, f"Traceback\n{failure.line()}\n")
    assert cause == Cause("EngineCannotStart", f"too little memory: {words}")


def test_a_network_that_is_down_is_a_setback():
    failure = explain(caused_by(OSError("We couldn't connect"), httpx.ConnectError("no route")))
    cause = seen_by_operator(failure.exit_status, failure.line())
    assert cause == Setback("DownloadFailed", "cannot download model for now: no route")


def test_the_rank_that_failed_is_blamed_and_not_those_that_lost_it(notes):
    note(RuntimeError("Connection closed by peer [127.0.0.1]:4"), notes)
    assert diagnose(SEE_ABOVE, notes).exit_status == EXIT_CRASH
    note(Exception("WorkerProc initialization failed. See stack trace for root cause."), notes)
    note(ValueError("no such\nweight"), notes)
    note(ValueError("a later error"), notes)
    assert diagnose(SEE_ABOVE, notes) == (EXIT_CANNOT_START, "vLLM failed: no such weight")


def test_the_error_of_a_rank_on_another_node_is_quoted(notes):
    note(RuntimeError("Worker failed with error 'no kernel', please check the stack trace for the root cause"), notes)
    assert "no kernel" in diagnose(SEE_ABOVE, notes).cause


def test_a_child_that_was_killed_counts_as_a_crash(notes):
    assert diagnose(SEE_ABOVE, notes).exit_status == EXIT_CRASH


def test_only_fatal_log_records_are_noted(notes):
    factory = logging.getLogRecordFactory()
    failures.note_logged_errors(notes)
    try:
        logging.getLogger("vllm").error("Failed to load plugin %s", "x", exc_info=ImportError("harmless"))
        logging.getLogger("vllm").error("EngineCore failed to start.", exc_info=KeyError("lm_head"))
    finally:
        logging.setLogRecordFactory(factory)
    assert diagnose(SEE_ABOVE, notes).cause == "vLLM failed: KeyError 'lm_head'"


def test_a_validation_error_gives_the_field_and_not_the_input():
    with pytest.raises(pydantic.ValidationError) as raised:
        pydantic.create_model("Config", seed=int)(seed="a secret")
    assert explain(raised.value).cause.startswith("vLLM failed: seed: Input should be a valid integer")
    assert "secret" not in explain(raised.value).cause


def test_the_launcher_explains_itself_and_a_missing_vllm():
    command = [sys.executable, "-m", "specfleet_vllm"]
    assert "SPECFLEET_POLICY" in subprocess.check_output([*command, "--help"], text=True)
    ended = subprocess.run([*command, "org/model"], capture_output=True, text=True)
    cause = seen_by_operator(ended.returncode, ended.stderr)
    assert cause.reason == "EngineCannotStart"
    assert cause.message.startswith("the plugin needs vLLM")


def test_the_cause_is_found_after_a_line_that_vllm_left_open(tmp_path):
    (tmp_path / "vllm.py").write_text("import sys; sys.stderr.write('Loading 50%')")
    ended = subprocess.run([sys.executable, "-m", "specfleet_vllm", "m"], cwd=tmp_path, capture_output=True, text=True)
    assert ended.stderr.startswith("Loading 50%")
    assert seen_by_operator(ended.returncode, ended.stderr).message.startswith("the plugin needs vLLM")

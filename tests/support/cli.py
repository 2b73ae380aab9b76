"""Starts `specfleet` as a user does, and finds the processes that it leaves."""

import json
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil

from tests.support import waiting

eventually = partial(waiting.eventually, pause_s=0.1)


def start(*args, **options):
    """Starts `specfleet` with SIGINT heeded, which it is not when the tests run as a shell's background job."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        command = [sys.executable, "-P", "-m", "specfleet_cli", *args]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    finally:
        signal.signal(signal.SIGINT, previous)


def processes_of(folder: Path):
    """The live processes that work in the folder or name it, found without the cluster's own records."""
    names = {str(folder), json.dumps(str(folder))[1:-1]}
    return {
        process
        for process in psutil.process_iter(["cwd", "cmdline"])
        if any(name in text for name in names for text in [process.info["cwd"] or "", *(process.info["cmdline"] or [])])
    }

"""Waits for something that another process does."""

import time

PATIENCE_S = 240
"""An engine's start can take over a minute on a busy machine."""


def eventually(check, timeout_s=PATIENCE_S, explain=lambda: "", pause_s=0.02):
    """Returns the first true result of `check`."""
    deadline = time.monotonic() + timeout_s
    while not (result := check()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout_s} s\n{explain()}"
        time.sleep(pause_s)
    return result

"""Runs vLLM's server with the plugin, and ends a failed start with one line that names the cause."""

import atexit
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from specfleet_vllm import arguments, failures
from specfleet_vllm.failures import Failure, StartupError


def main(argv: list[str]) -> None:
    if not argv or {"-h", "--help"} & set(argv):
        print(arguments.USAGE, end="")
        sys.exit(0 if argv else 2)
    # Until the server has its own handlers there is nothing to drain. As a container's first process, this one would
    # otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    outcome: list[Failure] = []
    atexit.register(_report, outcome)  # The first to be registered runs last, after all of vLLM's last words.
    with tempfile.NamedTemporaryFile(prefix="specfleet-errors-") as file:
        failure = _run(argv, Path(file.name))
    if failure:
        outcome.append(failure)
        sys.exit(failure.exit_status)


def _run(argv: list[str], notes: Path) -> Failure | None:
    os.environ[failures.NOTES_ENV] = str(notes)
    failures.note_logged_errors(notes)
    try:
        arguments.prepare_environment(os.environ)
        command, args = arguments.parse(argv)
        from specfleet_vllm import server  # It needs what vLLM brings, and `parse` explains a missing vLLM.

        return server.run(command, args, notes)
    except KeyboardInterrupt:  # vLLM raises it for SIGTERM too, while it loads.
        return None
    except Exception as error:
        if not isinstance(error, StartupError):
            traceback.print_exc()
        return failures.diagnose(error, notes)


def _report(outcome: list[Failure]) -> None:
    for failure in outcome:
        sys.stdout.flush()
        print(file=sys.stderr)  # A progress bar, or a process that died, may have left its line open.
        print(failure.line(), file=sys.stderr, flush=True)
        os._exit(failure.exit_status)  # The interpreter's own clean-up may print warnings.


if __name__ == "__main__":
    main(sys.argv[1:])
elif __name__ == "__mp_main__":  # One of vLLM's processes, which imports its parent's main module.
    failures.note_logged_errors(Path(os.environ[failures.NOTES_ENV]))

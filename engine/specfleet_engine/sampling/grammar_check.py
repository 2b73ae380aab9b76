"""Compiles a grammar in a process of its own. A short schema can take llguidance minutes, or overflow its stack."""

import resource
import subprocess
import sys
import threading

import llguidance

CPU_S = 2
_WALL_S = 30
_STACK_BYTES = 1 << 20
"""Less than any of the engine's threads has."""


def survives(grammar: str) -> bool:
    """Whether it compiles or is refused within the limits."""
    command, quiet = [sys.executable, "-P", __file__], subprocess.DEVNULL
    try:
        return not subprocess.run(
            command, input=grammar.encode(), stdout=quiet, stderr=quiet, timeout=_WALL_S
        ).returncode
    except subprocess.TimeoutExpired:
        return False


def _compile(grammar: str) -> None:
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),)).start()

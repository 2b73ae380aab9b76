"""Compiles a grammar in a process of its own. A short schema can take llguidance minutes, or overflow its stack."""

import resource
import subprocess
import sys
import threading

import llguidance

CPU_S = 2
"""The CPU time that a grammar may take to compile."""
_WALL_S = 30
"""The limit in real time, which leaves room for a busy machine."""
_STACK_BYTES = 1 << 20
"""The stack that it may take, which is less than any of the engine's threads has."""


def is_safe_to_compile(grammar: str) -> bool:
    """Returns whether llguidance accepts or rejects the grammar within the limits, instead of hanging or crashing."""
    try:
        result = subprocess.run(
            [sys.executable, "-P", __file__],
            input=grammar.encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_WALL_S,
        )
    except subprocess.TimeoutExpired:
        return False
    return result.returncode == 0


def _compile(grammar: str) -> None:
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),)).start()

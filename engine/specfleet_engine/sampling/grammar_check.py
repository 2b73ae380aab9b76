"""Compiles a grammar in a process of its own. A short schema can take llguidance minutes, or overflow its stack."""

import re
import resource
import subprocess
import sys
import threading

import llguidance
from llguidance.gbnf_to_lark import ASTNode, GrammarParser, RuleNode, RuleRefNode, resolve

CPU_S = 2
"""The CPU time that a grammar may take to compile."""
_WALL_S = 30
"""The limit in real time, which leaves room for a busy machine."""
_STACK_BYTES = 1 << 20
"""The stack that it may take, which is less than any of the engine's threads has."""
_ONE_EXPRESSION = "start: ROOT"
"""How a grammar without recursion begins. In Lark, capitals name a regular expression."""
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


def is_safe_to_compile(grammar: str) -> bool:
    """Returns whether llguidance accepts or rejects the grammar within the limits, instead of hanging or crashing."""
    result = _run_apart("compile", grammar)
    return result is not None and result.returncode == 0


def gbnf_as_lark(grammar: str) -> str:
    """Translates a grammar to llguidance's syntax, within the same limits. Raises `ValueError` if that fails."""
    result = _run_apart("translate", grammar)
    if result is None or result.returncode < 0:
        raise ValueError(f"it takes over {CPU_S} s to read")
    if result.returncode:
        raise ValueError(f"it is not valid GBNF: {result.stdout.decode()}")
    return result.stdout.decode()


def is_recursive(lark: str) -> bool:
    """Whether a result of `gbnf_as_lark` needs llguidance's parser, and not only its lexer."""
    return not lark.startswith(f"{_ONE_EXPRESSION}\n")


def _run_apart(job: str, grammar: str) -> subprocess.CompletedProcess[bytes] | None:
    try:
        return subprocess.run(
            [sys.executable, "-P", __file__, job],
            input=grammar.encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=_WALL_S,
        )
    except subprocess.TimeoutExpired:
        return None


def _compile(grammar: str) -> None:
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


def _translate(grammar: str) -> None:
    try:
        sys.stdout.buffer.write(_to_lark(grammar).encode())
    except Exception as error:  # llguidance raises plain Exception.
        sys.stdout.buffer.write(" ".join(str(error).split()).encode())
        sys.exit(1)


def _to_lark(gbnf: str) -> str:
    """Makes a grammar without recursion one regular expression, which no ambiguity slows down."""
    rules = _numbered(GrammarParser().parse(_ESCAPE.sub(_spell_out, gbnf)))
    resolve(rules)
    root = rules["start"]
    if not root.alternatives.is_terminal():
        return "\n".join(map(str, rules.values()))
    root.name = "ROOT"
    return "\n".join([_ONE_EXPRESSION, *map(str, rules.values())])


def _numbered(rules: dict[str, RuleNode]) -> dict[str, RuleNode]:
    """Renames all rules but `root`, since llguidance reserves `start` and confuses names that differ only in case."""
    names = {name: name if name == "root" else f"rule{index}" for index, name in enumerate(rules)}
    nodes: list[ASTNode] = list(rules.values())
    while nodes:
        node = nodes.pop()
        nodes += node.children()
        if isinstance(node, RuleNode | RuleRefNode):
            if node.name not in names:
                raise ValueError(f"it has no rule {node.name!a}")
            node.name = names[node.name]
    return {rule.name: rule for rule in rules.values()}


def _spell_out(escape: re.Match[str]) -> str:
    """llguidance drops the leading zeros of a Unicode escape, and then misreads it."""
    digits = escape[1] or escape[2]
    if not digits:
        return escape[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    text = sys.stdin.buffer.read().decode()
    if sys.argv[1] == "translate":
        _translate(text)
    else:
        threading.stack_size(_STACK_BYTES)
        threading.Thread(target=_compile, args=(text,)).start()

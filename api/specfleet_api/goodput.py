"""The speed-up that a chain of draft tokens is expected to give."""


def expected_tokens(acceptance: float, k: int) -> float:
    """The tokens from one step with a chain of `k`: 1 + a + a^2 + ... + a^k, where a is the acceptance rate.

    The 1 is the target's own token. A draft token counts only if all before it were accepted.
    """
    return sum(acceptance**depth for depth in range(k + 1))


def speedup(acceptance: float, k: int, level_cost: float) -> float:
    """Goodput over that of plain decoding: expected_tokens / (1 + k * level_cost).

    `level_cost` is what each level of draft adds to a step, as a share of a plain step.
    """
    return expected_tokens(acceptance, k) / (1 + k * level_cost)

"""What a chain of draft tokens is worth."""


def expected_tokens(acceptance: float, k: int) -> float:
    """Tokens from one step with a chain of `k`: the target's own, plus each draft whose whole path holds."""
    return sum(acceptance**depth for depth in range(k + 1))


def speedup(acceptance: float, k: int, level_cost: float) -> float:
    """Goodput against plain decoding, where each level adds `level_cost` plain steps to a step."""
    return expected_tokens(acceptance, k) / (1 + k * level_cost)

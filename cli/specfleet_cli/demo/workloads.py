"""Two kinds of request: one that the draft guesses well, and one that it guesses badly."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """Prompts that clients send in turn, and their sampling settings."""

    prompts: tuple[str, ...]
    temperature: float
    max_tokens: int


CODE = Workload(
    (
        "Write a Python function that checks whether a number is prime.",
        "Write a Python function that merges two sorted lists.",
        "Write a Python class for a stack with push, pop and peek.",
        "Write a Python function for binary search in a sorted list.",
    ),
    temperature=0,
    max_tokens=80,
)

# Sampled, because these small models repeat themselves under greedy decoding, and a repeat is easy to guess.
STORIES = Workload(
    (
        "Racconta una storia su un faro abbandonato.",
        "Cuenta una leyenda sobre un río que cambió de curso.",
        "Vertel een verhaal over een oude molen.",
        "Conte uma história sobre um pescador e a lua.",
        "Erzähle von einem Markttag in einer kleinen Stadt.",
    ),
    temperature=1,
    max_tokens=64,
)

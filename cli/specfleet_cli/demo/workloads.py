"""The kinds of request: one that the draft guesses well, one that it guesses badly, and one that it can learn."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """Prompts that clients send in turn, and their sampling settings."""

    prompts: tuple[str, ...]
    temperature: float
    max_tokens: int
    may_be_captured: bool = False

    def prompt(self, number: int) -> str:
        """The prompt of the request with this number. `{reference}` stands for a number that differs in each."""
        return self.prompts[number % len(self.prompts)].format(reference=4000 + number)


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

# No prompt recurs, but the answers follow a few patterns, which a few seconds of training can pick up.
HELP_DESK = Workload(
    (
        "My order {reference} has not arrived. What can I do?",
        "I have just opened account {reference}. How do I get started?",
        "Why was invoice {reference} charged twice?",
    ),
    temperature=0,
    max_tokens=48,
    may_be_captured=True,
)

"""Where the prompts of a level come from: a file, the built-in set, or a synthetic shape."""

import random
import re
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Self

from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.prompts import Prompt, read_prompts

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
"""The prompt file that is used without `--prompts`."""
SHAPES = {"short": "8-64:128", "long": "512:256"}
"""The named values of `--shape`, as input tokens:output tokens."""
_MAX_WORDS = 2**21
"""The longest synthetic prompt."""
# Common enough that the usual tokenizers have one token for each, with its space.
_WORDS = re.findall(
    r"\w+",
    "the of and to in is for on with as at by from that this it was are be have not but all can one new time year "
    "day way man world life hand part child place work week case point home water room mother area money story fact "
    "month book eye job word side kind head house friend hour game line end law car city name team idea body back "
    "face door art war party result change morning reason air force make know take see come think look want give use",
)


@dataclass(frozen=True)
class PromptSet:
    """A workload of real prompts, from a file or the built-in set."""

    name: str
    prompts: list[Prompt]

    @classmethod
    def read(cls, path: Path | None, seed: int) -> Self:
        prompts = read_prompts(path or BUILT_IN)
        random.Random(seed).shuffle(prompts)  # files tend to be sorted by kind, and a level may use only the start
        return cls(path.name if path else "built-in prompts", prompts)

    def take(self, count: int) -> list[Prompt]:
        """Returns the first `count` prompts, repeating if need be. All levels start alike, so they compare."""
        return list(islice(cycle(self.prompts), count))


@dataclass(frozen=True)
class SyntheticShape:
    """A workload of random words, with given input and output lengths. A word is about one token."""

    name: str
    min_words: int
    max_words: int
    output_tokens: int
    rng: random.Random

    @classmethod
    def parse(cls, text: str, seed: int) -> Self:
        """Parses the value of `--shape`: a name, `IN:OUT` or `MIN-MAX:OUT`."""
        text = SHAPES.get(text.lower(), text)
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?:(\d{1,9})", text)
        if match:
            shape = cls(
                name=f"synthetic {text}",
                min_words=int(match[1]),
                max_words=int(match[2] or match[1]),
                output_tokens=int(match[3]),
                rng=random.Random(seed),
            )
            if 1 <= shape.min_words <= shape.max_words <= _MAX_WORDS and shape.output_tokens >= 1:
                return shape
        raise BenchError(f"--shape takes short, long, or token counts such as 512:256 or 8-64:128, not {text!r}")

    def take(self, count: int) -> list[Prompt]:
        """Returns `count` prompts, which are new at each call."""
        lengths = [self.rng.randint(self.min_words, self.max_words) for _ in range(count)]
        return [Prompt(" ".join(self.rng.choices(_WORDS, k=length))) for length in lengths]


Workload = PromptSet | SyntheticShape

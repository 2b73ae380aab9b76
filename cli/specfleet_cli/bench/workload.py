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
SHAPES = {"short": "8-64:128", "long": "512:256"}
_MOST_WORDS = 2**21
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
    name: str
    prompts: list[Prompt]

    @classmethod
    def read(cls, path: Path | None, seed: int) -> Self:
        prompts = read_prompts(path or BUILT_IN)
        random.Random(seed).shuffle(prompts)  # files tend to be sorted by kind, and a level may use only the start
        return cls(path.name if path else "built-in prompts", prompts)

    def take(self, count: int) -> list[Prompt]:
        """Every level starts from the same prompt, so that levels can be compared."""
        return list(islice(cycle(self.prompts), count))


@dataclass(frozen=True)
class Shape:
    name: str
    least_words: int
    most_words: int
    output_tokens: int
    rng: random.Random

    @classmethod
    def parse(cls, text: str, seed: int) -> Self:
        text = SHAPES.get(text.lower(), text)
        if match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?:(\d{1,9})", text):
            least, most, output = int(match[1]), int(match[2] or match[1]), int(match[3])
            if 1 <= least <= most <= _MOST_WORDS and output >= 1:
                return cls(f"synthetic {text}", least, most, output, random.Random(seed))
        raise BenchError(f"--shape takes short, long, or token counts such as 512:256 or 8-64:128, not {text!r}")

    def take(self, count: int) -> list[Prompt]:
        """New prompts at each call."""
        lengths = [self.rng.randint(self.least_words, self.most_words) for _ in range(count)]
        return [Prompt(" ".join(self.rng.choices(_WORDS, k=length))) for length in lengths]


Workload = PromptSet | Shape

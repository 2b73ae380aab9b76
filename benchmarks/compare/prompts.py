"""Which prompts are measured: the second half of each group, from its end. The first half is for tuning."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle, zip_longest
from pathlib import Path

from transformers import AutoTokenizer

from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.prompts import Prompt, read_prompts

_SCREENING_TOKENS = 256
"""The longest prompt that is used to screen the peers' settings."""


class HeldOut:
    """The prompts of a file that are kept for measuring, by group."""

    def __init__(self, path: Path, model: Path) -> None:
        groups = defaultdict(list)
        for prompt in read_prompts(path):
            groups[prompt.group].append(prompt)
        self._groups = [group[len(group) // 2 :][::-1] for group in groups.values()]
        template = AutoTokenizer.from_pretrained(model).apply_chat_template
        self.tokens = {
            prompt: len(template(prompt.conversation(), add_generation_prompt=True, return_dict=False))
            for group in self._groups
            for prompt in group
        }
        """Each prompt's length under the chat template, which every server must agree with."""

    def one_of_each_group(self, round_: int) -> list[Prompt]:
        return [group[round_ % len(group)] for group in self._groups]

    def for_screening(self) -> list[Prompt]:
        """Returns each group's shortest prompt, if it is short enough. There is always at least one."""
        shortest = [min(group, key=self.tokens.__getitem__) for group in self._groups]
        return [prompt for prompt in shortest if self.tokens[prompt] <= _SCREENING_TOKENS] or shortest[:1]

    def short(self, max_tokens: int) -> Iterator[Prompt]:
        """Yields the prompts of at most this length endlessly, taking the groups in turn."""
        rows = zip_longest(*self._groups)
        prompts = [prompt for row in rows for prompt in row if prompt and self.tokens[prompt] <= max_tokens]
        if not prompts:
            raise BenchError(f"no held-out prompt has at most {max_tokens} tokens; raise --short-tokens")
        return cycle(prompts)

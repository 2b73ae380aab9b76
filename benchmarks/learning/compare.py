"""The stock and the learned draft side by side: two engines with the same history, one request at a time, in turns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.decode import Totals, decode
from benchmarks.figures import markdown_table, median_interval
from specfleet_api.generation import Chat, Request, Sampling
from specfleet_api.policy import Mode, Policy
from specfleet_cli.bench.prompts import Prompt
from specfleet_engine.llm import LLM


@dataclass
class _Side:
    replies: list[Totals] = field(default_factory=list)
    hits: float = 0
    trials: float = 0

    @property
    def rate(self) -> float:
        return sum(each.tokens for each in self.replies) / sum(each.seconds for each in self.replies)

    @property
    def tokens_per_step(self) -> float:
        return sum(each.tokens for each in self.replies) / sum(each.steps for each in self.replies)


def load_engines(target: str, drafts: Sequence[str]) -> list[LLM]:
    return [LLM(target, draft=draft, dtype="bfloat16", device="cpu", max_model_len=4096) for draft in drafts]


def plain_texts(llm: LLM, prompts: Sequence[Prompt], max_tokens: int) -> list[str]:
    """Plain decoding's replies. They also become the history that the engine's lookup draws on."""
    policy = llm.engine.policy
    llm.engine.set_policy(Policy(Mode.DISABLED, 0))
    replies = llm.generate([Chat(prompt.messages) for prompt in prompts], temperature=0, max_tokens=max_tokens)
    llm.engine.set_policy(policy)
    return [reply.text for reply in replies]


def compare(engines: Sequence[LLM], groups: Mapping[str, Sequence[Prompt]], max_tokens: int) -> str:
    """A table with a row for each group. The stock draft's engine comes first."""
    rows = []
    for group, prompts in groups.items():
        stock, learned = sides = (_Side(), _Side())
        for turn, prompt in enumerate(prompts):
            request = Request("bench", Chat(prompt.messages), Sampling(temperature=0, max_tokens=max_tokens))
            for llm, side in list(zip(engines, sides, strict=True))[:: -1 if turn % 2 else 1]:
                _ask(llm, request, side)
        pairs = list(zip(stock.replies, learned.replies, strict=True))
        rows.append(
            [
                f"{group} ({len(prompts)})",
                " -> ".join(f"{side.hits / max(1, side.trials):.3f}" for side in sides),
                " -> ".join(f"{side.tokens_per_step:.2f}" for side in sides),
                " -> ".join(f"{side.rate:.1f}" for side in sides),
                f"{learned.rate / stock.rate:.3f}",
                median_interval([after.rate / before.rate for before, after in pairs if before.tokens]),
                all(before.output == after.output for before, after in pairs),
            ]
        )
    header = ["Prompts", "Acceptance", "Tokens a step", "Tokens/s", "Ratio", "Median of pairs (95%)", "Same text"]
    return markdown_table(header, rows)


def _ask(llm: LLM, request: Request, side: _Side) -> None:
    stats = llm.engine.stats
    side.hits -= stats.hits
    side.trials -= stats.trials
    side.replies.append(Totals())
    decode(llm.engine, llm.engine.policy, request, side.replies[-1])
    side.hits += stats.hits
    side.trials += stats.trials

"""Shortens a completion's prompts, for vLLM's `truncate_prompt_tokens`."""

from specfleet_api.generation import BareText, Prompt
from specfleet_gateway.generator import Generator


async def truncate(generator: Generator, prompt: Prompt, limit_tokens: int, side: str) -> Prompt:
    """Drops tokens at that side of a prompt that is over the limit. Those that the tokenizer adds to a text stay."""
    if isinstance(prompt, tuple):
        return tuple(_cut(list(prompt), limit_tokens, side))
    assert isinstance(prompt, str)
    tokens = await generator.tokenize(prompt)
    if len(tokens) <= limit_tokens:
        return prompt
    bare = await generator.tokenize(BareText(prompt))
    added = len(tokens) - len(bare)
    if added > limit_tokens:
        return tuple(_cut(tokens, limit_tokens, side))
    start = next(index for index in range(added + 1) if tokens[index : index + len(bare)] == bare)
    return (*tokens[:start], *_cut(bare, limit_tokens - added, side), *tokens[start + len(bare) :])


def _cut(tokens: list[int], limit_tokens: int, side: str) -> list[int]:
    return tokens[max(0, len(tokens) - limit_tokens) :] if side == "left" else tokens[:limit_tokens]

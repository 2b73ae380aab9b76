"""Hermes, Qwen and SmolLM3: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`, and the common `<think>`."""

from specfleet_api.reply_formats.base import ObjectCalls, ThoughtFormat


def _write(calls: list[tuple[str, str]]) -> str:
    objects = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)


THOUGHT = ThoughtFormat(name="think", start="<think>", end="</think>", markers=("<think>", "</think>"))
CALLS = ObjectCalls(
    name="hermes", markers=("<tool_call>", "</tool_call>"), write=_write, signature=('<tool_call>{"name":',)
)

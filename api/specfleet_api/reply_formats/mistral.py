"""Mistral: `[TOOL_CALLS]f[ARGS]{...}`, or up to Small 3.1 `[TOOL_CALLS][{"name": "f", "arguments": {...}}]`."""

from specfleet_api.reply_formats.base import ObjectCalls, TaggedCalls, ThoughtFormat

THOUGHT = ThoughtFormat(name="mistral", start="[THINK]", end="[/THINK]", markers=("[THINK]", "[/THINK]"))
CALLS = TaggedCalls(
    name="mistral",
    start="[TOOL_CALLS]",
    separator=r"(\[CALL_ID\][A-Za-z0-9]*)?\[ARGS\]",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    short_ids=True,
)
LISTED_CALLS = ObjectCalls(
    name="mistral-list", start="[TOOL_CALLS]", end="", listed=True, markers=("[TOOL_CALLS]",), short_ids=True
)

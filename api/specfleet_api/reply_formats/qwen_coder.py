"""Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, on lines."""

from specfleet_api.reply_formats.base import ParameterTags, TaggedCalls

CALLS = TaggedCalls(
    name="qwen-coder",
    outer_start="<tool_call>",
    start="<function=",
    separator=">",
    arguments=ParameterTags(start="<parameter=", key=r"(?P<key>[^>\n]*)>", end="</parameter>", padding="\n"),
    end="</function>",
    outer_end="</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
)

"""GLM from 4.5 on: `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`."""

from specfleet_api.reply_formats.base import ParameterTags, TaggedCalls

CALLS = TaggedCalls(
    name="glm",
    start="<tool_call>",
    arguments=ParameterTags(start="<arg_key>", key=r"(?P<key>[^<]*)</arg_key>\s*<arg_value>", end="</arg_value>"),
    end="</tool_call>",
    markers=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    end_tokens=("<|observation|>",),
)

"""Gemma 4: `<|tool_call>call:f{city:<|"|>Ghent<|"|>,days:2}<tool_call|>`. FunctionGemma has other tags."""

from specfleet_api.reply_formats.base import QuotedStrings, TaggedCalls, ThoughtFormat


def _calls(name: str, *, start: str, quote: str, end: str, result: str) -> TaggedCalls:
    return TaggedCalls(
        name=name,
        start=f"{start}call:",
        arguments=QuotedStrings(quote=quote),
        end=end,
        markers=(start, quote, end),
        end_tokens=(result,),
    )


THOUGHT = ThoughtFormat(name="gemma", start="<|channel>thought", end="<channel|>", markers=("<|channel>", "<channel|>"))
CALLS = _calls("gemma", start="<|tool_call>", quote='<|"|>', end="<tool_call|>", result="<|tool_response>")
FUNCTION_CALLS = _calls(
    "function-gemma",
    start="<start_function_call>",
    quote="<escape>",
    end="<end_function_call>",
    result="<start_function_response>",
)

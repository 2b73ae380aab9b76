"""DeepSeek: JSON in a code fence (V3 and R1), bare JSON (V3.1), or a tag for each parameter (V3.2 and V4)."""

from dataclasses import replace

from specfleet_api.reply_formats.base import ParameterTags, TaggedCalls

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_CALLS_BEGIN = f"<{_BAR}tool▁calls▁begin{_BAR}>"
_CALL_BEGIN = f"<{_BAR}tool▁call▁begin{_BAR}>"
_SEP = f"<{_BAR}tool▁sep{_BAR}>"
_CALL_END = f"<{_BAR}tool▁call▁end{_BAR}>"
_CALLS_END = f"<{_BAR}tool▁calls▁end{_BAR}>"
_DSML = f"{_BAR}DSML{_BAR}"


def _write_v3(calls: list[tuple[str, str]]) -> str:
    each = (f"{_CALL_BEGIN}function{_SEP}{name}\n```json\n{arguments}\n```{_CALL_END}" for name, arguments in calls)
    return _CALLS_BEGIN + "\n".join(each) + _CALLS_END


def _write_v31(calls: list[tuple[str, str]]) -> str:
    each = (f"{_CALL_BEGIN}{name}{_SEP}{arguments}{_CALL_END}" for name, arguments in calls)
    return _CALLS_BEGIN + "".join(each) + _CALLS_END


V31_CALLS = TaggedCalls(
    name="deepseek-v3.1",
    outer_start=_CALLS_BEGIN,
    start=_CALL_BEGIN,
    separator=_SEP,
    end=_CALL_END,
    outer_end=_CALLS_END,
    markers=(_CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END),
    write=_write_v31,
    signature=(_SEP,),
)
V3_CALLS = replace(
    V31_CALLS,
    name="deepseek-v3",
    start=f"{_CALL_BEGIN}function{_SEP}",
    separator=r"\s*```json",
    write=_write_v3,
    signature=(_SEP, "```json"),
)
V32_CALLS = TaggedCalls(
    name="deepseek-v3.2",
    outer_start=f"<{_DSML}function_calls>",
    start=f'<{_DSML}invoke name="',
    separator='">',
    arguments=ParameterTags(
        start=f'<{_DSML}parameter name="',
        key=r'(?P<key>[^"]*)" string="(?P<is_string>true|false)">',
        end=f"</{_DSML}parameter>",
    ),
    end=f"</{_DSML}invoke>",
    outer_end=f"</{_DSML}function_calls>",
    markers=(_DSML,),
)
V4_CALLS = replace(V32_CALLS, name="deepseek-v4", outer_start=f"<{_DSML}tool_calls>", outer_end=f"</{_DSML}tool_calls>")

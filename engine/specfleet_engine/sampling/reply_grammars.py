"""Writes llguidance's grammars for replies of which only a part is held to a schema."""

import json
import re
from collections.abc import Sequence
from typing import Any

from specfleet_api.reply_formats.base import THOUGHT_GAP_LINES, CallFormat
from specfleet_api.reply_formats.registry import ReplyFormat, Start

JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""With a single style, all punctuation is forced, and no reply can run on in white space."""
_ANY_TEXT = "(?s:.*)"


def thought_then(answer_rule: str, reply_format: ReplyFormat) -> str:
    """Returns a grammar for a free thought and then an answer that meets the rule. The reply cannot end before."""
    tags = reply_format.thought
    before = f"thought {_regex(tags.after_thought)}?"
    if reply_format.start == Start.EITHER:
        before = f"({before})?"
    if tags.answer_header:
        before += f" {_regex(tags.answer_header)}"
    return _thought_grammar(before, answer_rule, reply_format)


def thought_then_text(answer_rule: str, reply_format: ReplyFormat, whole_gap: bool) -> str:
    """Like `thought_then`, but the reply must have a thought, and white space after it belongs to the answer.

    Up to `THOUGHT_GAP_LINES` newlines come between, which a parser drops. An answer that may itself begin with one
    needs the `whole_gap`.
    """
    gap = rf"/\n{{{THOUGHT_GAP_LINES}}}/" if whole_gap else rf"/\n{{1,{THOUGHT_GAP_LINES}}}/?"
    return _thought_grammar(f"thought {gap}", answer_rule, reply_format)


def _thought_grammar(before_answer: str, answer_rule: str, reply_format: ReplyFormat) -> str:
    tags = reply_format.thought
    opening = "" if reply_format.start == Start.THOUGHT else r"\s{0,2}" + re.escape(tags.start)
    thought = _regex(opening + _ANY_TEXT + re.escape(tags.end))
    return "\n".join([f"start: {before_answer} answer", f"thought[lazy]: {thought}", f"answer: {answer_rule}"])


def text_with_calls(schemas: dict[str, Any], form: CallFormat, special_ids: Sequence[int]) -> str:
    """Returns a grammar that allows any text and these special tokens, and constrains only these tools' arguments."""
    options = ["TEXT"]
    if special_ids:
        options.append(f"<[{','.join(map(str, special_ids))}]>")
    rules = ["TEXT: /(?s:.+)/"]
    endings: dict[str, list[str]] = {}
    for index, (name, schema) in enumerate(schemas.items()):
        # Where nothing marks the end of a name, the constraint begins at the shortest name that it begins with.
        stem = name if form.after_name else min(filter(name.startswith, schemas), key=len)
        rest = json.dumps(name.removeprefix(stem)) if name != stem else ""
        endings.setdefault(stem, []).append(rf"{rest} /[ \n]/? arguments{index}")
        rules.append(f"arguments{index}: {json_rule(schema)}")
    for index, (stem, alternatives) in enumerate(endings.items()):
        options.append(f"head{index} ({' | '.join(alternatives)})")
        rules.append(f"head{index}[lazy]: {_regex(_ANY_TEXT + form.before_name + re.escape(stem) + form.after_name)}")
    return "\n".join([f"start: ({' | '.join(options)})*", *rules])


def _regex(pattern: str) -> str:
    return "/" + pattern.replace("/", r"\/") + "/"


def json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE})}"

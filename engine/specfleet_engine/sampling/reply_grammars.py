"""Writes llguidance's grammars for replies of which only a part is held to a schema."""

import json
import re
from collections.abc import Sequence
from typing import Any

from specfleet_api.reply_formats.base import CallFormat
from specfleet_api.reply_formats.registry import ReplyFormat, Start

JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""With a single style, all punctuation is forced, and no reply can run on in white space."""
_ANY_TEXT = "(?s:.*)"


def thought_then(answer_rule: str, reply_format: ReplyFormat) -> str:
    """Returns a grammar for a free thought and then an answer that meets the rule. The reply cannot end before."""
    tags = reply_format.thought
    thought = _ANY_TEXT + re.escape(tags.end)
    if reply_format.start == Start.THOUGHT:
        parts = [f"thought {_regex(tags.after_thought)}?"]
    else:
        thought = r"\s{0,2}" + re.escape(tags.start) + thought
        parts = [f"(thought {_regex(tags.after_thought)}?)?"]
    if tags.answer_header:
        parts.append(_regex(tags.answer_header))
    return "\n".join(
        [f"start: {' '.join(parts)} answer", f"thought[lazy]: {_regex(thought)}", f"answer: {answer_rule}"]
    )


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

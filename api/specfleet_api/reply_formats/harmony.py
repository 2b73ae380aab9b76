"""gpt-oss: a reply is a run of messages, each `<|start|>assistant`, a header, `<|message|>`, a text and `<|end|>`.

The header names the channel: `analysis` for a thought, `final` for the answer, and `commentary` for a call or a remark
to the user. A call's header also has `to=functions.f`, before or after the channel. The prompt ends with the first
`<|start|>assistant`.
"""

from specfleet_api.reply_formats.base import TaggedCalls, ThoughtFormat

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"

THOUGHT = ThoughtFormat(
    name="harmony",
    start=f"{CHANNEL}analysis{MESSAGE}",
    end=END,
    markers=(START, CHANNEL, CONSTRAIN, MESSAGE, END),
    end_tokens=("<|return|>", "<|call|>"),
    after_thought=r"<\|start\|>assistant",
    answer_header=r"<\|channel\|>final( ?<\|constrain\|>json)?<\|message\|>",
)
CALLS = TaggedCalls(
    name="harmony", start="to=functions.", separator=r"((\s|<\|channel\|>|<\|constrain\|>)[a-z]*)*<\|message\|>"
)

"""Separates a reply's thought from the rest."""

from specfleet_api.reply_formats import harmony
from specfleet_api.reply_formats.base import THOUGHT_GAP_LINES
from specfleet_api.reply_formats.registry import ReplyFormat, Start
from specfleet_gateway.openai.parsing.text_stream import Reading, Sink, TextStream, TrimmedText


class ThoughtSplitter:
    """Splits one reply into its thought and the rest. The tags, and the white space beside them, are in neither."""

    def __init__(self, reply_format: ReplyFormat, has_schema: bool, keeps_space: bool) -> None:
        """With `keeps_space`, only `THOUGHT_GAP_LINES` newlines go after the thought. The rest is the answer's."""
        self._stream = TextStream()
        self._thought = TrimmedText()
        self._rest: list[str] = []
        if has_schema and reply_format.start == Start.ANSWER:  # The schema leaves no room for a thought.
            parser = _pass_on(self._stream, self._rest.append)
        elif reply_format.thought is harmony.THOUGHT:
            parser = _split_messages(self._stream, reply_format.start, self._thought.add, self._rest.append, has_schema)
        else:
            parser = _split_at_tags(self._stream, reply_format, self._thought.add, self._rest.append, keeps_space)
        self._parser = parser

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """Takes the next piece. Returns what is now certain to belong to the thought, and to the rest."""
        self._stream.feed(text, last, self._parser)
        rest = "".join(self._rest)
        self._rest.clear()
        return self._thought.take(), rest


def _split_at_tags(
    stream: TextStream, reply_format: ReplyFormat, thought: Sink, rest: Sink, keeps_space: bool
) -> Reading[None]:
    tags = reply_format.thought
    space = yield from stream.space()
    opened = yield from stream.skip(tags.start)
    if opened or reply_format.start == Start.THOUGHT:
        yield from stream.space()
        yield from stream.until([tags.end], thought)
        yield from stream.skip(tags.end)
        if keeps_space:
            for _ in range(THOUGHT_GAP_LINES):
                yield from stream.skip("\n")
        else:
            yield from stream.space()
    else:
        rest(space)
    yield from _pass_on(stream, rest)


def _pass_on(stream: TextStream, rest: Sink) -> Reading[None]:
    while text := (yield from stream.piece()):
        rest(stream.take(len(text)))


def _split_messages(stream: TextStream, start: Start, thought: Sink, rest: Sink, has_schema: bool) -> Reading[None]:
    """Sorts harmony's messages by their headers. A call keeps its header, for the parser of calls to read."""
    used: list[Sink] = []
    has_header = start == Start.EITHER
    while (yield from stream.piece()):
        sink = thought if start == Start.THOUGHT and not used else rest
        header = (yield from _read_header(stream)) if has_header else ""
        if header is None:
            return
        _, recipient, after = header.partition(harmony.CALLS.start)
        if not recipient and f"{harmony.CHANNEL}analysis" in header:
            sink = thought
        if sink in used:
            sink("\n")
        used.append(sink)
        if recipient:
            sink(recipient + after + harmony.MESSAGE)
        # Under a schema the answer runs to the reply's end, since one of its strings may spell the tag.
        yield from stream.until([] if has_schema and sink is rest else [harmony.END], sink)
        yield from stream.skip(harmony.END)
        has_header = True


def _read_header(stream: TextStream) -> Reading[str | None]:
    """Returns "" if the model has written no header, and None if the reply ends inside one."""
    yield from stream.space()
    if not (yield from stream.is_at(harmony.START, harmony.CHANNEL, "to=")):
        return ""
    pieces: list[str] = []
    yield from stream.until([harmony.MESSAGE], pieces.append)
    is_whole = yield from stream.skip(harmony.MESSAGE)
    return "".join(pieces) if is_whole else None

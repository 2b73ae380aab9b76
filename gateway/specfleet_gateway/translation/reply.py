"""Writes a chat completion as another API's reply, which is a list of thoughts, texts and calls."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from starlette.types import Receive, Scope, Send

from specfleet_api.generation import InvalidRequest, ModelInfo
from specfleet_gateway.generator import Generator
from specfleet_gateway.openai.choices import Json
from specfleet_gateway.openai.responses import CompletionResponse
from specfleet_gateway.translation.body import TranslatedBody
from specfleet_gateway.util.reply_buffers import ReplyBuffers


class Kind(Enum):
    THOUGHT = auto()
    TEXT = auto()
    CALL = auto()


@dataclass
class Part:
    """An unbroken run of thought or text, or one call, whose text is its arguments."""

    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class Progress:
    """What is known of the completion so far, in the words of chat completions."""

    model: str
    usage: Json
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class Writer(Protocol):
    """Makes the events of one reply. At most one part is open at a time."""

    def begin(self, progress: Progress) -> Iterable[Json]: ...

    def open(self, part: Part) -> Iterable[Json]: ...

    def extend(self, part: Part, text: str) -> Iterable[Json]: ...

    def close(self, part: Part, cut_short: bool) -> Iterable[Json]: ...

    def end(self, progress: Progress) -> Iterable[Json]: ...

    def fail(self, progress: Progress, error: Exception) -> Iterable[Json]: ...

    def document(self, progress: Progress) -> Json:
        """Returns the whole reply, once every part is closed."""


class TranslatedResponse(CompletionResponse):
    """A chat completion, written by a `Writer`. A whole reply is made by the same steps as a stream."""

    def __init__(
        self,
        generator: Generator,
        model: ModelInfo,
        body: TranslatedBody,
        writer: Writer,
        *,
        headers: Mapping[str, str],
        buffers: ReplyBuffers,
    ) -> None:
        with body.own_errors():
            super().__init__(generator, model, body.to_chat_body(), headers=headers, buffers=buffers)
        self._body_type = type(body)
        self._writer = writer
        self._begun = False
        self._part: Part | None = None
        self._last_choice: Json = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._body_type.own_errors():
            await super().__call__(scope, receive, send)

    def _whole_document(self, choices: list[Json]) -> Json:
        list(self._events_of(choices[0], choices[0]["message"]))
        return self._writer.document(self._progress())

    def _encode_event(self, choices: list[Json], usage: Json | None) -> bytes:
        return _encode(self._events_of(choices[0], choices[0]["delta"]))

    def _encode_end(self) -> bytes:
        return _encode(self._writer.end(self._progress()))

    def _encode_failure(self, error: Exception) -> bytes:
        if isinstance(error, InvalidRequest):
            error = self._body_type.in_own_words(error)
        return _encode([*self._begin(), *self._writer.fail(self._progress(), error)])

    def _events_of(self, choice: Json, message: Json) -> Iterator[Json]:
        self._last_choice = choice
        yield from self._begin()
        calls = message.get("tool_calls", ())
        # The rest of the open call was written before anything else in this delta. Only a new call has an id.
        for call in calls:
            if "id" not in call:
                yield from self._extend(call["function"]["arguments"])
        for kind, text in ((Kind.THOUGHT, message.get("reasoning")), (Kind.TEXT, message.get("content"))):
            if text:
                if not (self._part and self._part.kind is kind):
                    yield from self._open(Part(kind))
                yield from self._extend(text)
        for call in calls:
            if "id" in call:
                yield from self._open(Part(Kind.CALL, call["id"], call["function"]["name"]))
                yield from self._extend(call["function"]["arguments"])
        if choice["finish_reason"]:
            in_call = self._part is not None and self._part.kind is Kind.CALL
            stopped_in_call = in_call and choice["finish_reason"] == "stop"  # A whole call ends with `tool_calls`.
            yield from self._close(cut_short=stopped_in_call or choice["finish_reason"] == "length")

    def _begin(self) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self._writer.begin(self._progress())

    def _open(self, part: Part) -> Iterator[Json]:
        yield from self._close(cut_short=False)
        self._part = part
        yield from self._writer.open(part)

    def _extend(self, text: str) -> Iterator[Json]:
        assert self._part
        if text:
            self._part.pieces.append(text)
            yield from self._writer.extend(self._part, text)

    def _close(self, cut_short: bool) -> Iterator[Json]:
        if self._part:
            yield from self._writer.close(self._part, cut_short)
            self._part = None

    def _progress(self) -> Progress:
        choice = self._last_choice
        return Progress(
            self._common_fields["model"], self._usage(), choice.get("finish_reason"), choice.get("stop_reason")
        )


def _encode(events: Iterable[Json]) -> bytes:
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()

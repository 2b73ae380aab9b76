"""Writes a reply as a message, or as its events."""

import json
import uuid
from collections.abc import Iterator

from specfleet_api.util.jsontext import read_json
from specfleet_gateway.anthropic.body import MessagesBody
from specfleet_gateway.openai.choices import Json
from specfleet_gateway.openai.errors import describe
from specfleet_gateway.translation.reply import Kind, Part, Progress


class MessagesWriter:
    """A `Writer` that makes a content block of each part.

    A call is held until it is whole, because its `input` must be an object and the model may write something else.
    """

    def __init__(self, body: MessagesBody) -> None:
        self._id = f"msg_{uuid.uuid4().hex}"
        self._max_tokens = body.max_tokens
        self._streamed_kinds = (Kind.THOUGHT, Kind.TEXT) if body.shows_thoughts else (Kind.TEXT,)
        self._blocks: list[Json] = []
        """Those that are done."""

    def begin(self, progress: Progress) -> Iterator[Json]:
        message = self.document(progress) | {"stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": message}

    def open(self, part: Part) -> Iterator[Json]:
        if part.kind in self._streamed_kinds:
            yield self._start(_block(part.kind, ""))

    def extend(self, part: Part, text: str) -> Iterator[Json]:
        if part.kind not in self._streamed_kinds:
            yield {"type": "ping"}
        elif part.kind is Kind.THOUGHT:
            yield self._delta({"type": "thinking_delta", "thinking": text})
        else:
            yield self._delta({"type": "text_delta", "text": text})

    def close(self, part: Part, cut_short: bool) -> Iterator[Json]:
        if part.kind is Kind.CALL:
            yield from self._write_call(part)
        elif part.kind in self._streamed_kinds:
            yield self._stop(_block(part.kind, part.text))

    def end(self, progress: Progress) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(progress), "usage": _usage(progress.usage)}
        yield {"type": "message_stop"}

    def fail(self, progress: Progress, error: Exception) -> Iterator[Json]:
        yield describe(error).for_anthropic()

    def document(self, progress: Progress) -> Json:
        return self._ending(progress) | {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": progress.model,
            "content": list(self._blocks),
            "usage": _usage(progress.usage),
        }

    def _write_call(self, call: Part) -> Iterator[Json]:
        """A call whose arguments are cut short or are no object becomes text, so that no tool runs on half of them."""
        arguments = _read_object(call.text)
        if arguments is None:
            text = f'{{"name": {json.dumps(call.name)}, "arguments": {call.text}'
            yield self._start(_block(Kind.TEXT, ""))
            yield self._delta({"type": "text_delta", "text": text})
            yield self._stop(_block(Kind.TEXT, text))
            return
        block = {"type": "tool_use", "id": call.call_id, "name": call.name}
        yield self._start(block | {"input": {}})
        yield self._delta({"type": "input_json_delta", "partial_json": call.text})
        yield self._stop(block | {"input": arguments})

    def _start(self, block: Json) -> Json:
        return {"type": "content_block_start", "index": len(self._blocks), "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks), "delta": delta}

    def _stop(self, block: Json) -> Json:
        self._blocks.append(block)
        return {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _ending(self, progress: Progress) -> Json:
        if progress.finish_reason == "length":
            used_all = progress.usage["completion_tokens"] >= self._max_tokens
            return {"stop_reason": "max_tokens" if used_all else "model_context_window_exceeded", "stop_sequence": None}
        if progress.finish_reason == "tool_calls" and any(block["type"] == "tool_use" for block in self._blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(progress.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": progress.stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}


def _block(kind: Kind, text: str) -> Json:
    if kind is Kind.THOUGHT:
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _read_object(text: str) -> Json | None:
    try:
        value = read_json(text, "arguments")
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Raises for what a reply cannot carry.
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _usage(usage: Json) -> Json:
    """Anthropic counts the tokens from the cache apart from the other input tokens."""
    cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "input_tokens": usage["prompt_tokens"] - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage["completion_tokens"],
    }

"""Writes a reply as a response object, or as its events."""

import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Any

from specfleet_gateway.openai.choices import Json
from specfleet_gateway.openai.errors import describe
from specfleet_gateway.responses.body import ResponsesBody
from specfleet_gateway.translation.reply import Kind, Part, Progress

_ID_PREFIXES = {Kind.THOUGHT: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}
_EVENT_PREFIXES = {
    Kind.THOUGHT: "response.reasoning_text",
    Kind.TEXT: "response.output_text",
    Kind.CALL: "response.function_call_arguments",
}


class ResponsesWriter:
    """A `Writer` that makes an output item of each part."""

    def __init__(self, body: ResponsesBody) -> None:
        self._fixed_fields = body.settings() | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
        }
        self._sequence_numbers = count()
        self._items: list[Json] = []
        """Those that are done."""
        self._item_id = ""
        """That of the open item."""

    def begin(self, progress: Progress) -> Iterator[Json]:
        response = self._response(progress, "in_progress") | {"usage": None}
        yield self._event("response.created", response=response)
        yield self._event("response.in_progress", response=response)

    def open(self, part: Part) -> Iterator[Json]:
        self._item_id = _new_id(_ID_PREFIXES[part.kind])
        item = self._item(part, "in_progress", content=[])
        yield self._event("response.output_item.added", output_index=len(self._items), item=item)
        if part.kind is not Kind.CALL:
            yield self._part_event(part, "response.content_part.added", part=_content(part))

    def extend(self, part: Part, text: str) -> Iterator[Json]:
        yield self._text_event(part, "delta", delta=text)

    def close(self, part: Part, cut_short: bool) -> Iterator[Json]:
        content = _content(part)
        if part.kind is Kind.CALL:
            yield self._text_event(part, "done", name=part.name, arguments=part.text)
        else:
            yield self._text_event(part, "done", text=part.text)
            yield self._part_event(part, "response.content_part.done", part=content)
        item = self._item(part, "incomplete" if cut_short else "completed", content=[content])
        yield self._event("response.output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)

    def end(self, progress: Progress) -> Iterator[Json]:
        response = self.document(progress)
        yield self._event(f"response.{response['status']}", response=response)

    def fail(self, progress: Progress, error: Exception) -> Iterator[Json]:
        failure = describe(error)
        # The API's reference has the fields at the top of the event, but its clients raise only for `error`.
        fields = failure.for_openai()["error"]
        yield self._event("error", code=failure.code, message=failure.message, param=failure.param, error=fields)
        cause = {"code": "server_error" if failure.status >= 500 else "invalid_prompt", "message": failure.message}
        yield self._event("response.failed", response=self._response(progress, "failed") | {"error": cause})

    def document(self, progress: Progress) -> Json:
        if progress.finish_reason == "length":
            return self._response(progress, "incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response(progress, "completed") | {"completed_at": int(time.time())}

    def _response(self, progress: Progress, status: str) -> Json:
        return self._fixed_fields | {
            "status": status,
            "model": progress.model,
            "output": list(self._items),
            "usage": _usage(progress.usage),
            "error": None,
            "incomplete_details": None,
        }

    def _item(self, part: Part, status: str, content: list[Json]) -> Json:
        item = {"id": self._item_id, "status": status}
        match part.kind:
            case Kind.THOUGHT:
                return item | {"type": "reasoning", "summary": [], "content": content}
            case Kind.TEXT:
                return item | {"type": "message", "role": "assistant", "content": content}
            case Kind.CALL:
                return item | {
                    "type": "function_call",
                    "call_id": part.call_id,
                    "name": part.name,
                    "arguments": part.text,
                }

    def _text_event(self, part: Part, stage: str, /, **fields: Any) -> Json:
        if part.kind is Kind.TEXT:
            fields["logprobs"] = []
        return self._part_event(part, f"{_EVENT_PREFIXES[part.kind]}.{stage}", **fields)

    def _part_event(self, part: Part, event_type: str, /, **fields: Any) -> Json:
        if part.kind is not Kind.CALL:
            fields["content_index"] = 0
        return self._event(event_type, item_id=self._item_id, output_index=len(self._items), **fields)

    def _event(self, event_type: str, /, **fields: Any) -> Json:
        return {"type": event_type, "sequence_number": next(self._sequence_numbers)} | fields


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _content(part: Part) -> Json:
    if part.kind is Kind.THOUGHT:
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


def _usage(usage: Json) -> Json:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cache_write_tokens": 0} | usage["prompt_tokens_details"],
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": usage["completion_tokens_details"],
        "total_tokens": usage["total_tokens"],
    }

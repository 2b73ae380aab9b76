"""Counts the tokens of a reply that is passed through over HTTP, from vLLM or from another endpoint.

A stream of completions has usage only on request. So the meter asks for it on every event, and takes out again what
the client has not asked for.
"""

import re
from http import HTTPStatus
from typing import Any

from starlette.types import Message, Send

from specfleet_gateway.endpoint import usage_fields
from specfleet_gateway.endpoint.media import GENERATE_PATH
from specfleet_gateway.endpoint.payload import Payload
from specfleet_gateway.endpoint.usage import Usage
from specfleet_gateway.endpoint.usage_fields import USAGE_KEY, Counts, UsageField
from specfleet_gateway.router.proxy.events import EVENT_END, mentions_error
from specfleet_gateway.util.prefix_hash import TOKEN_BYTES

_COMPLETION_PATHS = ("/v1/completions", "/v1/chat/completions", "/invocations", GENERATE_PATH)
_PARSED_BYTES = 256 << 10
"""A whole reply up to this size is parsed. A larger one is searched as it passes."""
_OVERLAP_BYTES = 4 << 10
_MAX_EVENT_BYTES = 64 << 20
_NO_CHOICES = re.compile(rb'"choices": ?\[\]')
_INDEX = re.compile(rb'"choices": ?\[\{"index": ?(\d{1,9})')
_FINISHED = b'"finish_reason":"'
_FINGERPRINT = re.compile(rb',"system_fingerprint":"(?:[^"\\]|\\.)*"')
_LAST_EVENTS = re.compile(rb'"type": ?"(message_delta|response\.(completed|incomplete)|message-end)"|"choices": ?\[\]')
_OUTPUT_EVENTS = re.compile(rb'"type": ?"[\w.-]*delta"|"choices": ?\[\{')


class Meter:
    """Stands between one reply and the server's `send`."""

    def __init__(self, path: str, payload: Payload, usage: Usage, send: Send) -> None:
        self._path = path
        self._payload = payload
        self._usage = usage
        self._send = send
        self._asks_for_usage = path in _COMPLETION_PATHS and payload.stream and payload.stream_options is not None
        self._is_stream = False
        self._unread = bytearray()
        self._passed_bytes = 0
        self._last_counts: Counts | None = None
        self._choices: dict[int, Counts] = {}
        self._prompts: set[int] = set()
        self._last_events: list[bytes] = []
        self._reported = Counts(0, 0)
        self._unreported_events = 0
        self.refused = False
        """Whether the status or a stream's first event is an error, so that the request costs nothing."""
        self.is_final = False
        """Whether the reply has stated its totals."""

    def fields(self) -> dict[str, Any]:
        """Returns what to set in the request's body."""
        if not self._asks_for_usage:
            return {}
        return {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}

    def estimate(self) -> None:
        """Settles a request whose totals are not known. Each event that has come with no count is one token."""
        reported = self._reported
        is_exact = bool(reported.prompt_tokens) and not self._unreported_events
        reply_tokens = reported.reply_tokens + self._unreported_events
        if not self._is_stream:
            reply_tokens = min(self._payload.reply_estimate_tokens, self._passed_bytes // TOKEN_BYTES)
        if self._payload.background and not self._is_stream:
            reply_tokens = self._payload.reply_estimate_tokens
        prompt_tokens = reported.prompt_tokens or self._payload.prompt_estimate_tokens
        self._usage.update(prompt_tokens, reply_tokens, is_exact=is_exact)

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.refused = message["status"] >= HTTPStatus.BAD_REQUEST
            self._is_stream = dict(message["headers"]).get(b"content-type", b"").startswith(b"text/event-stream")
        elif self._is_stream:
            message = {**message, "body": self._read_events(message["body"], last=not message["more_body"])}
        elif not self.refused:
            self._read_whole(message["body"], last=not message["more_body"])
        await self._send(message)

    def _read_whole(self, piece: bytes, *, last: bool) -> None:
        self._unread += piece
        self._passed_bytes += len(piece)
        if self._passed_bytes <= _PARSED_BYTES:
            self._last_counts = usage_fields.in_document(bytes(self._unread)) if last else None
        else:
            field = usage_fields.last_field(bytes(self._unread))
            self._last_counts = field.counts if field else self._last_counts
            del self._unread[:-_OVERLAP_BYTES]
        if last and self._last_counts:  # An earlier one may be the client's, in a tool's schema that the reply repeats.
            self._report(self._last_counts, is_final=True)

    def _read_events(self, piece: bytes, *, last: bool) -> bytes:
        """Returns what the client gets of the events that `piece` completes."""
        searched = max(0, len(self._unread) - 1)
        self._unread += piece
        events = []
        if self._unread.find(EVENT_END, searched) >= 0:
            *events, rest = bytes(self._unread).split(EVENT_END)
            self._unread[:] = rest
        passed = b"".join(map(self._read_event, events))
        if last or len(self._unread) > _MAX_EVENT_BYTES:
            passed += self._take_last_events() + self._unread
            self._unread.clear()
        return passed

    def _read_event(self, event: bytes) -> bytes:
        if event.startswith(b":"):
            return event + EVENT_END
        if mentions_error(event) or event.startswith(b"event: response.failed"):
            self._usage.broke_off = True
            self.refused = self._usage.first_token_s is None
        else:
            self._usage.note_token()
        field = usage_fields.last_field(event) if self._asks_for_usage else None
        if field:
            return self._read_completion(event, field)
        counts = usage_fields.in_document(event.partition(b"data:")[2]) if USAGE_KEY in event else None
        if counts:  # Anthropic's last event may have only the reply's tokens.
            counts = Counts(counts.prompt_tokens or self._reported.prompt_tokens, counts.reply_tokens)
            self._report(counts, is_final=bool(_LAST_EVENTS.search(event)))
        elif not self.is_final and _OUTPUT_EVENTS.search(event):
            self._unreported_events += 1
            self.estimate()
        return self._take_last_events() + event + EVENT_END

    def _read_completion(self, event: bytes, field: UsageField) -> bytes:
        assert self._payload.stream_options
        wants_totals, wants_each = self._payload.stream_options
        if _NO_CHOICES.search(event):
            self._report(field.counts, is_final=True)
            return event + EVENT_END if wants_totals else self._take_last_events(_FINGERPRINT.search(event))
        # Only the bundled engine puts a space after a colon. It counts all choices together, and vLLM each apart.
        is_bundled = event.startswith(b" ", field.start + len(USAGE_KEY))
        self._report(field.counts if is_bundled else self._add_choice(event, field.counts), is_final=False)
        if wants_each and (wants_totals or is_bundled):
            return event + EVENT_END
        if is_bundled or self._path == GENERATE_PATH:
            null = USAGE_KEY + (b" null" if is_bundled else b"null")
            return event[: field.start] + null + event[field.end :] + EVENT_END
        event = event[: field.start].removesuffix(b",") + event[field.end :]
        if _FINISHED in event and not wants_totals:
            self._last_events.append(event)
            return b""
        return event + EVENT_END

    def _add_choice(self, event: bytes, counts: Counts) -> Counts:
        """Returns the totals, given the counts of one choice."""
        match = _INDEX.search(event)
        index = int(match[1]) if match else 0
        prompt = index // self._payload.n
        new_prompt_tokens = 0 if prompt in self._prompts else counts.prompt_tokens
        new_reply_tokens = counts.reply_tokens - self._choices.get(index, Counts(0, 0)).reply_tokens
        self._prompts.add(prompt)
        self._choices[index] = counts
        return Counts(self._reported.prompt_tokens + new_prompt_tokens, self._reported.reply_tokens + new_reply_tokens)

    def _take_last_events(self, fingerprint: re.Match[bytes] | None = None) -> bytes:
        """vLLM writes its fingerprint into the event with the totals or, without one, into each choice's last event.

        So these wait for the totals.
        """
        events = self._last_events
        self._last_events = []
        if fingerprint:
            events = [event.removesuffix(b"}") + fingerprint[0] + b"}" for event in events]
        return b"".join(event + EVENT_END for event in events)

    def _report(self, counts: Counts, *, is_final: bool) -> None:
        self._reported = counts
        self._unreported_events = 0
        self.is_final = is_final
        self._usage.is_complete = is_final and self._is_stream
        self._usage.update(*counts)

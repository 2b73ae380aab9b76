"""Sends one streamed completion request and times its tokens."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from specfleet_cli.bench.client import Client, error_message, one_line, refusal
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.lines import split_lines
from specfleet_cli.bench.prompts import Prompt


@dataclass(frozen=True)
class RequestOptions:
    """The settings that all requests of a run share. They are saved in the report under these names."""

    model: str
    max_tokens: int = 128
    temperature: float = 0.0
    seed: int | None = None
    """Request i gets `seed + i`."""
    ignore_eos: bool = False
    chat: bool = True
    """False sends a text prompt to `/v1/completions`, untemplated. Messages always go as a chat."""
    cache_salt: bool = True
    """Gives each request a salt of its own, so that none gains from what the server has seen."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Merged over the body. None removes a field."""
    timeout_s: float = 1800.0


@dataclass
class RequestResult:
    """The timing and output of one request.

    Times are `time.perf_counter` seconds. A request that failed has an `error`, and counts no tokens.
    """

    prompt: Prompt
    sent_at: float
    first_token_at: float | None = None
    last_token_at: float | None = None
    ended_at: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    text: str = ""
    finish_reason: str | None = None
    error: str | None = None

    @property
    def ttft_s(self) -> float | None:
        """The time to first token. Unknown if the request failed."""
        return None if self.error or self.first_token_at is None else self.first_token_at - self.sent_at

    @property
    def tpot_s(self) -> float | None:
        """The time per output token after the first. Unknown if the whole reply came in one event."""
        first = self.first_token_at
        last = self.last_token_at
        if first is None or last is None or last == first or self.output_tokens < 2:
            return None
        return (last - first) / (self.output_tokens - 1)


class _RequestFailed(Exception):
    """Ends one request. Its text becomes the result's `error`."""


async def send(client: Client, prompt: Prompt, options: RequestOptions, index: int = 0) -> RequestResult:
    """Sends the request with this index in its run, and records any failure in the result.

    Raises `BenchError` only if the server reports no usage, since then nothing can be measured.
    """
    path, body = _build_request(prompt, options, index)
    result = RequestResult(prompt, sent_at=time.perf_counter())
    try:
        async with asyncio.timeout(options.timeout_s), await client.post(path, body) as response:
            if response.status != 200:
                raise _RequestFailed(await refusal(response))
            await _read_stream(response, result)
    except _RequestFailed as error:
        result.error = str(error)
    except TimeoutError:
        result.error = f"not finished after {options.timeout_s:g} s"
    except aiohttp.ClientPayloadError:
        result.error = "the stream ended before the reply did"
    except (aiohttp.ClientError, OSError) as error:
        result.error = one_line(f"connection failed: {error}")
    result.ended_at = time.perf_counter()
    return result


def _build_request(prompt: Prompt, options: RequestOptions, index: int) -> tuple[str, dict[str, Any]]:
    """Builds the path and the JSON body. Fields that are None are left out."""
    body: dict[str, Any] = {
        "model": options.model,
        "max_tokens": options.max_tokens,
        "temperature": options.temperature,
        "seed": None if options.seed is None else options.seed + index,
        "ignore_eos": options.ignore_eos or None,
        "cache_salt": secrets.token_hex(16) if options.cache_salt else None,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if options.chat or not isinstance(prompt.content, str):
        path = "/v1/chat/completions"
        body["messages"] = prompt.conversation()
    else:
        path = "/v1/completions"
        body["prompt"] = prompt.content
    return path, {name: value for name, value in {**body, **options.extra}.items() if value is not None}


async def _read_stream(response: aiohttp.ClientResponse, result: RequestResult) -> None:
    """Reads the event stream into `result`."""
    usage = None
    started = False
    done = False
    async with aclosing(stream_events(response)) as events:
        async for data in events:
            started = True
            if data == b"[DONE]":
                done = True
                break
            try:
                usage = _record_event(json.loads(data), result) or usage
            except (ValueError, TypeError, AttributeError) as error:
                raise _RequestFailed(one_line(f"not a completion event: {data.decode(errors='replace')}")) from error
    if not started:
        raise _RequestFailed(one_line(f"the reply is not a stream of events (its type is {response.content_type})"))
    # Some servers close the stream without [DONE].
    if not (done or result.finish_reason):
        raise _RequestFailed("the stream ended before the reply did")
    match usage:
        case {"prompt_tokens": int(prompt_tokens), "completion_tokens": int(output_tokens)}:
            result.prompt_tokens = prompt_tokens
            result.output_tokens = output_tokens
        case _:
            raise BenchError(
                "the server sent no `usage` in its stream, so tokens cannot be counted (one event may hold several); "
                "it must support stream_options.include_usage"
            )


def _record_event(event: Any, result: RequestResult) -> Any:
    """Records one event's text and time in the result, and returns its usage, if any."""
    if event.get("error") or event.get("object") == "error":
        raise _RequestFailed(f"error in the stream: {error_message(event)}")
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or ""
        result.text += text
        result.finish_reason = choice.get("finish_reason") or result.finish_reason
        # A first event with only the role is not a token. A finish reason is one, since the EOS token has no text.
        if text or choice.get("finish_reason") or any(map(delta.get, ("reasoning", "reasoning_content", "tool_calls"))):
            result.last_token_at = time.perf_counter()
            result.first_token_at = result.first_token_at or result.last_token_at
    return event.get("usage")


async def stream_events(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """Yields the payload of each `data:` line of a server-sent event stream."""
    async for line in split_lines(response.content.iter_any()):
        field_name, _, value = line.partition(b":")
        if field_name == b"data" and value.strip():
            yield value.strip()

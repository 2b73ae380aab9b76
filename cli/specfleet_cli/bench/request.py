"""One streamed request, timed."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from specfleet_api.util.lines import split_lines
from specfleet_cli.bench.client import Client, error_message, one_line, refusal
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.prompts import Prompt


@dataclass(frozen=True)
class Options:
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
class Result:
    """Times are `time.perf_counter` seconds. A request that failed has an `error`, and counts no tokens."""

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
        return None if self.error or self.first_token_at is None else self.first_token_at - self.sent_at

    @property
    def tpot_s(self) -> float | None:
        """The mean time for each token after the first. Unknown if the whole reply came in one event."""
        first, last = self.first_token_at, self.last_token_at
        if first is None or last is None or last == first or self.output_tokens < 2:
            return None
        return (last - first) / (self.output_tokens - 1)


class _Failed(Exception):
    pass


async def send(client: Client, prompt: Prompt, options: Options, index: int = 0) -> Result:
    """A failure goes into the result. Only a server that reports no usage raises, since nothing can be measured."""
    path, body = _request(prompt, options, index)
    result = Result(prompt, sent_at=time.perf_counter())
    try:
        async with asyncio.timeout(options.timeout_s), await client.post(path, body) as response:
            if response.status != 200:
                raise _Failed(await refusal(response))
            await _read(response, result)
    except _Failed as error:
        result.error = str(error)
    except TimeoutError:
        result.error = f"not finished after {options.timeout_s:g} s"
    except aiohttp.ClientPayloadError:
        result.error = "the stream ended before the reply did"
    except (aiohttp.ClientError, OSError) as error:
        result.error = one_line(f"connection failed: {error}")
    result.ended_at = time.perf_counter()
    return result


def _request(prompt: Prompt, options: Options, index: int) -> tuple[str, dict[str, Any]]:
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
        path, body["messages"] = "/v1/chat/completions", prompt.conversation()
    else:
        path, body["prompt"] = "/v1/completions", prompt.content
    return path, {name: value for name, value in {**body, **options.extra}.items() if value is not None}


async def _read(response: aiohttp.ClientResponse, result: Result) -> None:
    usage, done, started = None, False, False
    async with aclosing(_events(response)) as events:
        async for data in events:
            started = True
            if done := data == b"[DONE]":
                break
            try:
                usage = _take(json.loads(data), result) or usage
            except (ValueError, TypeError, AttributeError) as error:
                raise _Failed(one_line(f"not a completion event: {data.decode(errors='replace')}")) from error
    if not started:
        raise _Failed(one_line(f"the reply is not a stream of events (its type is {response.content_type})"))
    # Some servers close the stream without [DONE].
    if not (done or result.finish_reason):
        raise _Failed("the stream ended before the reply did")
    match usage:
        case {"prompt_tokens": int(prompt_tokens), "completion_tokens": int(output_tokens)}:
            result.prompt_tokens, result.output_tokens = prompt_tokens, output_tokens
        case _:
            raise BenchError(
                "the server sent no `usage` in its stream, so tokens cannot be counted (one event may hold several); "
                "it must support stream_options.include_usage"
            )


def _take(event: Any, result: Result) -> Any:
    """Notes one event in the result, and returns its usage."""
    if event.get("error") or event.get("object") == "error":
        raise _Failed(f"error in the stream: {error_message(event)}")
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or ""
        result.text += text
        result.finish_reason = choice.get("finish_reason") or result.finish_reason
        # An opener that holds only the role is no token. The end is one: the end token has no text.
        if text or choice.get("finish_reason") or any(map(delta.get, ("reasoning", "reasoning_content", "tool_calls"))):
            result.last_token_at = time.perf_counter()
            result.first_token_at = result.first_token_at or result.last_token_at
    return event.get("usage")


async def _events(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """The payload of each `data:` line."""
    async for line in split_lines(response.content.iter_any(), unended=True):
        if line.startswith(b"data:") and (data := line[5:].strip()):
            yield data

"""Chunks as OpenAI completions, whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from specfleet_api.generation import (
    MAX_LOGPROBS,
    Chunk,
    InvalidRequest,
    ModelInfo,
    Request,
    RequestFailed,
    Unavailable,
    short_salt,
)
from specfleet_gateway.generator import Generator
from specfleet_gateway.openai.choices import ChatChoice, Choice, TextChoice
from specfleet_gateway.openai.errors import error_response
from specfleet_gateway.openai.merge_streams import merged
from specfleet_gateway.openai.requests import ChatBody, CompletionBody, GenerationBody
from specfleet_gateway.openai.tool_parser import CallReader
from specfleet_gateway.telemetry.request_log import REQUEST_ID, read_origin

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Completion(Response):
    """Generates while it responds, so that one scope covers waiting, running and a client that leaves.

    Nothing is sent until the request is admitted, so a refusal still becomes a status.
    """

    def __init__(
        self, generator: Generator, model: ModelInfo, body: GenerationBody, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        self._generator, self._body = generator, body
        chat, sampling = isinstance(body, ChatBody), body.to_sampling()
        name = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        origin = read_origin(headers or {}, name)
        shared: dict[str, Any] = {"cache_salt": short_salt(body.cache_salt), "origin": origin, "model": body.model}
        samplings = [sampling, *(replace(sampling, choice=choice) for choice in range(1, body.n))]
        pairs = product(body.to_prompts(), samplings)
        self._requests = [Request(f"{name}-{index}", *pair, **shared) for index, pair in enumerate(pairs)]
        scored = sampling.logprobs is not None
        self._choices = {request.id: _choice(body, index, scored) for index, request in enumerate(self._requests)}
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": name,
            "object": chat_object if chat else "text_completion",
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._respond(scope, receive, send))
        departure = asyncio.create_task(_client_left(receive))
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            departure.cancel()
            await asyncio.wait([work, departure])
        if not work.cancelled():
            work.result()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with merged(self._generator, self._requests) as chunks:
                await self._echo()
                if self._body.stream:
                    await self._stream(chunks, send)
                else:
                    await (await self._whole(chunks))(scope, receive, send)
        except InvalidRequest as error:
            if error.param != "schema":
                raise
            raise InvalidRequest(self._body.schema_param, f"{self._body.schema_param}: {error}") from None

    async def _echo(self) -> None:
        if isinstance(self._body, CompletionBody) and self._body.echo:
            prompts = self._body.to_prompts()
            texts = [await self._generator.detokenize(one) if isinstance(one, tuple) else one for one in prompts]
            for index, choice in enumerate(self._choices.values()):
                assert isinstance(choice, TextChoice)
                choice.echo(str(texts[index // self._body.n]))

    async def _whole(self, chunks: AsyncIterator[Chunk]) -> Response:
        logprobs, headers = 0, {REQUEST_ID: self._requests[0].origin.request_id}
        async for chunk in chunks:
            self._add(chunk)
            logprobs += sum(1 + len(each.top) for each in (*chunk.prompt_logprobs, *chunk.logprobs))
            if logprobs > MAX_LOGPROBS:
                raise InvalidRequest(
                    "logprobs", f"the reply has over {MAX_LOGPROBS} logprobs; stream it, or ask for fewer"
                )

        def reply() -> dict[str, Any]:
            return self._head | {
                "choices": [choice.take() for choice in self._choices.values()],
                "usage": self._usage(),
            }

        if not logprobs:
            return JSONResponse(reply(), headers=headers)
        return Response(await asyncio.to_thread(lambda: _dump_gently(reply())), 200, headers, "application/json")

    async def _stream(self, chunks: AsyncIterator[Chunk], send: Send) -> None:
        options, request_id = self._body.stream_options, self._requests[0].origin.request_id
        headers = [*_STREAM_HEADERS, (REQUEST_ID.encode(), request_id.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for chunk in chunks:
                if event := await asyncio.to_thread(self._news, chunk) if chunk.prompt_logprobs else self._news(chunk):
                    await send({"type": "http.response.body", "body": event, "more_body": True})
            end = (self._event([], self._usage()) if options.include_usage else b"") + b"data: [DONE]\n\n"
        except (Unavailable, RequestFailed) as error:
            end = b"data: %b\n\n" % bytes(error_response(error).body)
        await send({"type": "http.response.body", "body": end})

    def _news(self, chunk: Chunk) -> bytes | None:
        if (choice := self._add(chunk).take()) is None:
            return None
        return self._event([choice], self._usage() if self._body.stream_options.continuous_usage_stats else None)

    def _add(self, chunk: Chunk) -> Choice:
        if chunk.fingerprint:
            self._head["model"], self._head["system_fingerprint"] = chunk.model, chunk.fingerprint
        (choice := self._choices[chunk.request_id]).add(chunk)
        return choice

    def _event(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None) -> bytes:
        # ASCII only: some clients split lines at U+2028 and U+0085 too.
        event, scored = self._head | {"choices": choices, "usage": usage}, choices and choices[0]["logprobs"]
        return b"data: %b\n\n" % (_dump_gently(event) if scored else json.dumps(event).encode())

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        lasts, n = [choice.last for choice in self._choices.values()], self._body.n
        prompts = [last for at in range(0, len(lasts), n) if (last := next(filter(None, lasts[at : at + n]), None))]
        read, written = sum(last.prompt_tokens for last in prompts), sum(one.completion_tokens for one in lasts if one)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(last.cached_tokens for last in prompts)},
        }


def _dump_gently(value: object) -> bytes:
    """In Python, so that other threads can run meanwhile. Logprobs can take seconds."""
    return "".join(json.JSONEncoder().iterencode(value)).encode()


def _choice(body: GenerationBody, index: int, scored: bool) -> Choice:
    if not isinstance(body, ChatBody):
        return TextChoice(index, scored, isinstance(body, CompletionBody) and body.only_echo)
    names = [tool.function.name for tool in body.callable_tools]
    listed = body.tool_choice == "required" or body.response_format.type != "text"
    strict = [tool.function.name for tool in body.callable_tools if tool.function.strict]
    calls = CallReader(names, body.parallel_tool_calls, listed, strict) if names else None
    return ChatChoice(index, scored, body.stream, calls)


async def _client_left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

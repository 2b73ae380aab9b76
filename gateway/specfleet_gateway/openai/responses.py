"""Writes a completion in OpenAI's format, whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from functools import partial

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from specfleet_api.generation import (
    MAX_LOGPROBS,
    Chunk,
    InvalidRequest,
    ModelInfo,
    RequestFailed,
    Unavailable,
)
from specfleet_gateway.generator import Generator
from specfleet_gateway.openai.choices import ChatChoice, Choice, Json, TextChoice
from specfleet_gateway.openai.delivery import Delivery, delivering, until_disconnect
from specfleet_gateway.openai.encoding import dump_in_pieces, run_encoder
from specfleet_gateway.openai.errors import error_response
from specfleet_gateway.openai.logprob_limit import check_logprobs, too_many_in_reply
from specfleet_gateway.openai.merge_streams import generate_all
from specfleet_gateway.openai.requests import ChatBody, CompletionBody, GenerationBody
from specfleet_gateway.openai.truncation import truncate
from specfleet_gateway.telemetry.request_log import REQUEST_ID, read_origin
from specfleet_gateway.util.reply_buffers import LOGPROB_BYTES, ReplyBuffers, count_logprobs
from specfleet_gateway.util.tenancy import tenant_of

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class CompletionResponse(Response):
    """The response to a text or chat completion.

    It generates while it responds, so that one scope covers waiting, running and a client that disconnects. Nothing is
    sent until the request is admitted, so a refusal still becomes an HTTP status.
    """

    def __init__(
        self,
        generator: Generator,
        model: ModelInfo,
        body: GenerationBody,
        headers: Mapping[str, str] | None = None,
        max_logprobs: int = MAX_LOGPROBS,
        buffers: ReplyBuffers | None = None,
    ) -> None:
        """`headers` are the request's. `max_logprobs` limits those of its prompts, and all if it is not streamed."""
        super().__init__()
        self._generator = generator
        self._body = body
        self._max_model_len = model.max_model_len
        self._max_logprobs = max_logprobs
        self._buffers = buffers or ReplyBuffers()
        if isinstance(body, ChatBody):
            completion_id = f"chatcmpl-{uuid.uuid4().hex}"
            object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            completion_id = f"cmpl-{uuid.uuid4().hex}"
            object_type = "text_completion"
        origin = read_origin(headers or {}, body.request_id or completion_id)
        self._request_id = origin.request_id
        self._requests = body.to_requests(completion_id, origin)
        self._choices = {
            request.id: make_choice(body, index, with_logprobs=body.output_logprobs is not None)
            for index, request in enumerate(self._requests)
        }
        self._common_fields: Json = {
            "id": f"{completion_id.partition('-')[0]}-{body.request_id}" if body.request_id else completion_id,
            "object": object_type,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tenant = tenant_of(scope)
        if tenant.name:
            self._requests = [replace(request, tenant=tenant) for request in self._requests]
        await until_disconnect(self._respond(scope, send), receive)

    async def _respond(self, scope: Scope, send: Send) -> None:
        await self._truncate_prompts()
        prompt_logprobs = await check_logprobs(
            self._generator,
            self._requests,
            n=self._body.n,
            streamed=self._body.stream,
            max_model_len=self._max_model_len,
            limit=self._max_logprobs,
        )
        prompt_ids = await self._add_prompt_token_ids() if self._body.return_token_ids else 0
        with delivering(self._buffers, scope, send) as delivery:
            try:
                async with generate_all(self._generator, self._requests) as chunks:
                    await self._echo_prompts()
                    if self._body.stream:
                        # The choices keep them while they wait their turn, and the engine until each one ends.
                        delivery.reply.held_bytes += LOGPROB_BYTES * prompt_logprobs
                        await self._stream(chunks, delivery)
                        return
                    content = await self._collect(chunks, prompt_ids)
            except InvalidRequest as error:
                if error.param != "schema":
                    raise
                raise self._naming_schema_param(error) from None
            del chunks  # It holds the last chunk, which may be large, and the client may be slow.
            self._choices.clear()
            await delivery.write_json(content, {REQUEST_ID: self._request_id})

    def _naming_schema_param(self, error: Exception) -> Exception:
        """The engine knows only `schema`, so this names the parameter that the client sent."""
        if isinstance(error, InvalidRequest) and error.param == "schema":
            return InvalidRequest(self._body.schema_param, f"{self._body.schema_param}: {error}")
        return error

    async def _truncate_prompts(self) -> None:
        body = self._body
        if not (isinstance(body, CompletionBody) and body.truncate_prompt_tokens):
            return
        prompts = [
            await truncate(self._generator, prompt, body.truncate_prompt_tokens, body.truncation_side)
            for prompt in body.to_prompts()
        ]
        self._requests = [replace(each, prompt=prompts[index // body.n]) for index, each in enumerate(self._requests)]

    async def _echo_prompts(self) -> None:
        if not (isinstance(self._body, CompletionBody) and self._body.echo):
            return
        texts = [
            await self._generator.detokenize(prompt) if isinstance(prompt, tuple) else str(prompt)
            for prompt in (request.prompt for request in self._requests[:: self._body.n])
        ]
        for index, choice in enumerate(self._choices.values()):
            assert isinstance(choice, TextChoice)
            choice.echo(texts[index // self._body.n])

    async def _add_prompt_token_ids(self) -> int:
        """Gives each choice of a completion its prompt's ids, or the first of a chat. Returns how many they have."""
        step = self._body.n if isinstance(self._body, ChatBody) else 1
        count = 0
        for index in range(0, len(self._requests), step):
            request = self._requests[index]
            if index % self._body.n == 0:
                prompt = request.prompt
                ids = list(prompt) if isinstance(prompt, tuple) else await self._generator.tokenize(prompt)
            self._choices[request.id].prompt_token_ids = ids
            count += len(ids)
            if count > self._max_logprobs:
                message = f"return_token_ids would give over {self._max_logprobs} ids of prompts; ask for fewer choices"
                raise InvalidRequest("return_token_ids", message)
        return count

    async def _collect(self, chunks: AsyncIterator[Chunk], prompt_ids: int) -> bytes:
        """Reads every chunk, and returns the body of the whole response, which has so many ids of prompts."""
        logprob_count = 0
        async for chunk in chunks:
            self._add(chunk)
            logprob_count += count_logprobs(chunk.prompt_logprobs) + count_logprobs(chunk.logprobs)
            if logprob_count > self._max_logprobs:
                raise too_many_in_reply(self._max_logprobs)
        values = logprob_count + prompt_ids

        def encode() -> bytes:
            choices = list(filter(None, (choice.take() for choice in self._choices.values())))
            document = self._whole_document(choices)
            return dump_in_pieces(document) if values else bytes(JSONResponse(document).body)

        return await run_encoder(encode, values)

    async def _stream(self, chunks: AsyncIterator[Chunk], delivery: Delivery) -> None:
        await delivery.start([*_STREAM_HEADERS, (REQUEST_ID.encode(), self._request_id.encode())])
        try:
            async for chunk in chunks:
                event = await run_encoder(partial(self._event_for, chunk), count_logprobs(chunk.prompt_logprobs))
                if event:
                    await delivery.write(event)
                if chunk.logprobs:  # These are slow to encode, and a backlog of them would never give up the loop.
                    await asyncio.sleep(0)
            ending = self._encode_end()
        except (InvalidRequest, Unavailable, RequestFailed) as error:
            # The status has been sent, so the error becomes the last event.
            ending = self._encode_failure(self._naming_schema_param(error))
        await delivery.write(ending, last=True)

    def _event_for(self, chunk: Chunk) -> bytes | None:
        choice = self._add(chunk).take()
        if choice is None:
            return None
        usage = self._usage() if self._body.stream_options.usage_on_every_event else None
        return self._encode_event([choice], usage)

    def _add(self, chunk: Chunk) -> Choice:
        """Adds the chunk to its choice, and returns that choice."""
        if chunk.fingerprint:  # A gateway says which model answered, since replicas differ during a rollout.
            self._common_fields["model"] = chunk.model
            self._common_fields["system_fingerprint"] = chunk.fingerprint
        choice = self._choices[chunk.request_id]
        choice.add(chunk)
        return choice

    # Another API's response overrides the next four methods, to write the same completion in its own format.

    def _whole_document(self, choices: list[Json]) -> Json:
        return self._common_fields | self._take_prompt_fields(choices) | {"choices": choices, "usage": self._usage()}

    def _encode_end(self) -> bytes:
        usage = self._encode_event([], self._usage()) if self._body.stream_options.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def _encode_failure(self, error: Exception) -> bytes:
        return b"data: %b\n\n" % bytes(error_response(error).body)

    def _encode_event(self, choices: list[Json], usage: Json | None) -> bytes:
        # Events are ASCII only, since some clients split lines at U+2028 and U+0085 too.
        event = self._common_fields | self._take_prompt_fields(choices) | {"choices": choices, "usage": usage}
        has_logprobs = choices and choices[0]["logprobs"]
        data = dump_in_pieces(event) if has_logprobs else json.dumps(event).encode()
        return b"data: %b\n\n" % data

    def _take_prompt_fields(self, choices: list[Json]) -> Json:
        """A chat has one prompt, so vLLM puts what it says of that beside the choices, and not in each."""
        fields: Json = {}
        if isinstance(self._body, ChatBody):
            for choice in choices:
                fields |= {name: choice.pop(name) for name in ("prompt_logprobs", "prompt_token_ids") if name in choice}
        return fields

    def _usage(self) -> Json:
        """Counts the tokens so far. A prompt counts once, however many choices it has."""
        chunk_by_prompt: dict[int, Chunk] = {}
        completion_tokens = 0
        reasoning_tokens = 0
        for index, choice in enumerate(self._choices.values()):
            if choice.last_chunk:
                chunk_by_prompt.setdefault(index // self._body.n, choice.last_chunk)
                completion_tokens += choice.last_chunk.completion_tokens
                reasoning_tokens += choice.last_chunk.reasoning_tokens
        prompt_tokens = sum(chunk.prompt_tokens for chunk in chunk_by_prompt.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(chunk.cached_tokens for chunk in chunk_by_prompt.values())},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }


def make_choice(body: GenerationBody, index: int, with_logprobs: bool) -> Choice:
    """Returns the kind of choice that the body asks for."""
    if isinstance(body, CompletionBody):
        return TextChoice(index, with_logprobs, body)
    assert isinstance(body, ChatBody)
    return ChatChoice(index, with_logprobs, body)

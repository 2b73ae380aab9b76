"""Converts between protobuf messages and the types of `specfleet_api.generation`: `read_*` from, `write_*` to."""

import asyncio
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from specfleet_api.generation import (
    MAX_MESSAGE_PARTS,
    MODEL_DEFAULTS,
    BareText,
    Chat,
    Chunk,
    InvalidRequest,
    Logprob,
    Message,
    Origin,
    Prompt,
    Request,
    Resolved,
    Sampling,
    ToolCall,
    short_salt,
)
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_store.tenants import Tenant


def read_request(message: pb.GenerateRequest, origin: Origin) -> Request:
    """The caller must have checked that the sender may name a tenant, if the message does."""
    sampling = read_sampling(message.sampling)
    return Request(
        id=uuid.uuid4().hex,
        prompt=read_prompt(message),
        sampling=sampling,
        generated=tuple(message.generated),
        fingerprint=message.fingerprint,
        cache_salt=short_salt(message.cache_salt),
        origin=origin,
        model=message.model,
        priority=message.priority,
        caller=short_salt(message.caller),
        end_user=short_salt(message.end_user),
        store=message.store or not message.HasField("store"),
        tenant=_read_tenant(message),
    )


def _read_tenant(message: pb.GenerateRequest) -> Tenant:
    try:
        return Tenant(message.tenant, message.tenant_priority)
    except ValueError as error:
        raise InvalidRequest("tenant", str(error)) from None


def read_sampling(message: pb.Sampling) -> Sampling:
    """Fields that the message leaves out keep their defaults, and are noted so that the model's own can apply."""
    fields: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    fields["stop"] = tuple(message.stop)
    fields["stop_token_ids"] = tuple(message.stop_token_ids)
    fields["logit_bias"] = tuple(message.logit_bias.items())
    return Sampling(**fields, unset=frozenset(MODEL_DEFAULTS).difference(fields))


def read_prompt(message: pb.GenerateRequest) -> Prompt:
    match message.WhichOneof("prompt"):
        case "text":
            return message.text
        case "bare_text":
            return BareText(message.bare_text)
        case "chat":
            return _read_chat(message.chat)
        case "tokens":
            return tuple(message.tokens.ids)
        case _:
            raise InvalidRequest("prompt", "the prompt is missing; set text, chat or tokens")


def _read_chat(chat: pb.Chat) -> Chat:
    # The messages are counted first, so that a huge list is refused without a walk over it.
    max_calls = MAX_MESSAGE_PARTS - len(chat.messages)
    if max_calls < 0 or sum(len(message.tool_calls) for message in chat.messages) > max_calls:
        raise InvalidRequest("messages", f"messages has over {MAX_MESSAGE_PARTS} messages and calls")
    fields: dict[str, Any] = {field.name: value for field, value in chat.ListFields()}
    fields["messages"] = tuple(map(_read_message, chat.messages))
    return Chat(**fields)


def _read_message(message: pb.Message) -> Message:
    calls = tuple(ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls)
    return Message(message.role, message.content, calls, message.tool_call_id, message.reasoning, message.name)


def read_logprobs(messages: Iterable[pb.Logprob]) -> tuple[Logprob, ...]:
    return tuple(
        Logprob(m.token, m.data, m.value if m.HasField("value") else None, read_logprobs(m.top), m.rank)
        for m in messages
    )


def write_logprobs(logprobs: Iterable[Logprob]) -> list[pb.Logprob]:
    return [
        pb.Logprob(token=token, data=data, value=value, top=write_logprobs(top), rank=rank)
        for token, data, value, top, rank in logprobs
    ]


def write_options(request: Request) -> pb.GenerateRequest:
    """Writes all of a request but its prompt."""
    message = pb.GenerateRequest(sampling=write_sampling(request.sampling))
    message.generated.extend(request.generated)
    message.fingerprint = request.fingerprint
    message.cache_salt = request.cache_salt
    message.priority = request.priority
    message.caller = request.caller
    message.end_user = request.end_user
    message.store = request.store
    message.tenant = request.tenant.name
    message.tenant_priority = request.tenant.priority
    return message


async def write_reply(chunk: Chunk, fingerprint: str, for_gateway: bool) -> pb.GenerateReply:
    """`fingerprint` stands in if the chunk has none. A gateway is also told what it needs to resume the reply."""
    prompt_logprobs = []
    if chunk.prompt_logprobs:  # There can be so many that they would stall the event loop.
        prompt_logprobs = await asyncio.to_thread(write_logprobs, chunk.prompt_logprobs)
    return pb.GenerateReply(
        token_ids=chunk.token_ids,
        text=chunk.text,
        prompt_tokens=chunk.prompt_tokens,
        completion_tokens=chunk.completion_tokens,
        finish_reason=chunk.finish_reason or "",
        fingerprint=chunk.fingerprint or fingerprint,
        cached_tokens=chunk.cached_tokens,
        logprobs=write_logprobs(chunk.logprobs),
        prompt_logprobs=prompt_logprobs,
        in_thought=chunk.in_thought,
        reply_format=chunk.reply_format,
        reasoning_tokens=chunk.reasoning_tokens,
        stop_string=chunk.stop_string,
        resolved=_write_resolved(chunk.resolved) if for_gateway and chunk.resolved else None,
    )


def _write_resolved(resolved: Resolved) -> pb.Resolved:
    return pb.Resolved(
        prompt=pb.Tokens(ids=resolved.prompt),
        sampling=pb.Sampling(**{name: getattr(resolved.sampling, name) for name in (*MODEL_DEFAULTS, "reply_format")}),
        # A model's configuration may name an id that no token has, such as -1.
        end_tokens=sorted(token for token in resolved.end_tokens if 0 <= token < 2**32),
    )


def write_sampling(sampling: Sampling) -> pb.Sampling:
    fields = {name: value for name, value in vars(sampling).items() if name != "unset" and name not in sampling.unset}
    fields["logit_bias"] = dict(sampling.logit_bias)
    for param in ("stop_token_ids", "logit_bias"):
        if fields[param]:
            write_tokens(list(fields[param]), param)  # Raises for an id that the message cannot carry.
    return pb.Sampling(**fields)


def write_prompt(prompt: Prompt) -> pb.GenerateRequest:
    if isinstance(prompt, Chat):
        fields: dict[str, Any] = vars(prompt) | {"messages": map(_write_message, prompt.messages)}
        return pb.GenerateRequest(chat=pb.Chat(**fields))
    if isinstance(prompt, BareText):
        return pb.GenerateRequest(bare_text=prompt)
    if isinstance(prompt, str):
        return pb.GenerateRequest(text=prompt)
    return pb.GenerateRequest(tokens=write_tokens(prompt, "prompt"))


def _write_message(message: Message) -> pb.Message:
    calls = [pb.ToolCall(**call._asdict()) for call in message.tool_calls]
    fields: dict[str, Any] = vars(message) | {"tool_calls": calls}
    return pb.Message(**fields)


def write_tokens(ids: Sequence[int], param: str) -> pb.Tokens:
    """Raises `InvalidRequest`, naming `param`, if an id does not fit an unsigned 32-bit integer."""
    try:
        return pb.Tokens(ids=ids)
    except (ValueError, OverflowError):
        wrong = next(token for token in ids if not 0 <= token < 2**32)
        raise InvalidRequest(param, f"{param} holds token id {wrong!s:.40}, which no model has") from None

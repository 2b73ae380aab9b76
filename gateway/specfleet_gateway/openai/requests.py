"""Validates OpenAI request bodies, and converts them to a `Request` for each choice."""

import hashlib
import json
import secrets
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, field_validator

from specfleet_api.cache_scope import END_USER_FIELDS
from specfleet_api.generation import (
    MAX_LISTED_TOKENS,
    MAX_MESSAGE_PARTS,
    MAX_TOP_LOGPROBS,
    MODEL_DEFAULTS,
    BareText,
    InvalidRequest,
    Origin,
    Prompt,
    Request,
    Sampling,
    short_salt,
)
from specfleet_gateway.openai.conversation import Messages, TemplateOptions
from specfleet_gateway.openai.fields import StrictModel, Text, TokenLimit, check_unicode
from specfleet_gateway.openai.tools import (
    NamedChoice,
    ResponseFormat,
    Schema,
    Tool,
    Tools,
    calls_key,
    calls_schema,
    strict_argument_schemas,
    write_schema,
    write_tools,
)
from specfleet_gateway.openai.unsupported import refuse_unsupported

MAX_CHOICES = 128
"""The limit on `n` times the number of prompts."""


class Body(StrictModel):
    """The body of any POST route."""

    model: str = ""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """Raises `InvalidRequest`, naming the first field that is wrong."""
        try:
            data = json.loads(raw)
        except RecursionError:
            raise InvalidRequest("body", "the body is nested too deeply") from None
        except ValueError as error:
            raise InvalidRequest("body", f"the body is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise InvalidRequest("body", "the body must be a JSON object")
        refuse_unsupported(data, cls.model_fields)
        _check_message_count(data.get("messages"))
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _first_problem(error) from None


def _first_problem(error: ValidationError) -> InvalidRequest:
    """Words pydantic's first complaint as `messages[0].role: <rule>, not <value>`."""
    problem = error.errors()[0]
    field, *rest = problem["loc"]
    path = str(field) + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in rest)
    message = f"{path}: {problem['msg'].removeprefix('Value error, ')}"
    if problem["type"] not in ("missing", "value_error"):
        message += f", not {problem['input']!r:.80}"
    return InvalidRequest(str(field), message)


def _check_message_count(messages: Any) -> None:
    """Refuses too many messages before validation, which runs on the event loop and takes time for each object."""
    if not isinstance(messages, list):
        return
    count = len(messages)
    for message in messages:
        if isinstance(message, dict):
            for parts in (message.get("content"), message.get("tool_calls")):
                if isinstance(parts, list):
                    count += len(parts)
    if count > MAX_MESSAGE_PARTS:
        raise InvalidRequest("messages", f"messages has {count} messages and parts; the limit is {MAX_MESSAGE_PARTS}")


class StreamOptions(StrictModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    """The fields that text and chat completions share."""

    default_max_tokens: ClassVar[int | None] = None

    temperature: float = Sampling.temperature
    top_p: float = Sampling.top_p
    top_k: int = Sampling.top_k
    min_p: float = Sampling.min_p
    presence_penalty: float = Sampling.presence_penalty
    frequency_penalty: float = Sampling.frequency_penalty
    repetition_penalty: float = Sampling.repetition_penalty
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float] = Field(default={})
    seed: int | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: list[Text] = Field(default=[], fail_fast=True)
    stop_token_ids: list[int] = Field(default=[], fail_fast=True)
    min_tokens: int = 0
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    cache_salt: Text = ""
    # Under another name, so that `store: true` stays unsupported: it asks for a reply that can be fetched later.
    may_store: bool = Field(default=True, alias="store")
    user: Text = ""
    safety_identifier: Text = ""
    prompt_cache_key: Text = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_bias_count(cls, bias: Any) -> Any:
        if isinstance(bias, dict) and len(bias) > MAX_LISTED_TOKENS:
            raise ValueError(f"must have at most {MAX_LISTED_TOKENS} tokens")
        return bias

    @property
    def schema_param(self) -> str:
        """The parameter that `Sampling.schema` comes from."""
        return "response_format"

    @property
    def end_user(self) -> str:
        """A digest of the fields that name an end user, or "" if none does. All three must match for it to match."""
        names = [getattr(self, name) for name in END_USER_FIELDS]
        return hashlib.sha256(json.dumps(names).encode()).hexdigest() if any(names) else ""

    def to_requests(self, completion_id: str, origin: Origin) -> list[Request]:
        """Returns one request for each choice: `n` for the first prompt, then `n` for the second, and so on."""
        first = self.to_sampling()
        samplings = [first, *(replace(first, choice=choice) for choice in range(1, self.n))]
        common = Request(
            id=completion_id,
            prompt=(),
            cache_salt=short_salt(self.cache_salt),
            origin=origin,
            model=self.model,
            priority=self.priority,
            caller=secrets.token_hex(16),
            end_user=self.end_user,
            store=self.may_store,
        )
        return [
            replace(common, id=f"{completion_id}-{index}", prompt=prompt, sampling=sampling)
            for index, (prompt, sampling) in enumerate(product(self.to_prompts(), samplings))
        ]

    def to_prompt(self) -> Prompt:
        """Returns the prompt, or the first if there are several."""
        raise NotImplementedError

    def to_prompts(self) -> list[Prompt]:
        return [self.to_prompt()]

    def to_sampling(self) -> Sampling:
        same_names = (*MODEL_DEFAULTS, "presence_penalty", "frequency_penalty", "seed", "min_tokens", "ignore_eos")
        return Sampling(
            **{name: getattr(self, name) for name in same_names},
            logit_bias=tuple((int(token), bias) for token, bias in self.logit_bias.items()),
            stop=tuple(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            max_tokens=self.max_completion_tokens or self.max_tokens or self.default_max_tokens,
            schema=write_schema(self._output_schema(), self.schema_param),
            unset=frozenset(MODEL_DEFAULTS) - self.model_fields_set,
        )

    def _output_schema(self) -> Schema | None:
        """Returns the JSON schema that constrains the whole reply, if there is one."""
        return self.response_format.to_schema()


class CompletionBody(GenerationBody):
    """The body of `/v1/completions`."""

    default_max_tokens = 16

    prompt: str | tuple[int, ...] | list[str | tuple[int, ...]]
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: int | None = None

    @field_validator("prompt", mode="plain")
    @classmethod
    def _parse_prompts(cls, prompt: Any) -> str | tuple[int, ...] | list[str | tuple[int, ...]]:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        if not is_batch:
            return _parse_prompt(prompt)
        if len(prompt) > MAX_CHOICES:
            raise ValueError(f"must have at most {MAX_CHOICES} prompts")
        return list(map(_parse_prompt, prompt)) if len(prompt) > 1 else _parse_prompt(prompt[0])

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_absent(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @property
    def only_echo(self) -> bool:
        """Whether the request asks for no new tokens, as one does that only scores its prompt."""
        return self.max_tokens == 0 and not self.max_completion_tokens

    def to_prompt(self) -> Prompt:
        return self.to_prompts()[0]

    def to_prompts(self) -> list[Prompt]:
        prompts = self.prompt if isinstance(self.prompt, list) else [self.prompt]
        bare = not self.add_special_tokens
        return [BareText(prompt) if bare and isinstance(prompt, str) else prompt for prompt in prompts]

    def to_sampling(self) -> Sampling:
        if self.only_echo and not self.echo:
            raise InvalidRequest("max_tokens", "max_tokens must be at least 1, unless echo is true")
        if self.n * len(self.to_prompts()) > MAX_CHOICES:
            raise InvalidRequest("n", f"n times the number of prompts must be at most {MAX_CHOICES}")
        sampling = super().to_sampling()
        if self.only_echo:  # The engine always generates a token, which the response then drops.
            sampling = replace(sampling, max_tokens=1)
        return replace(sampling, logprobs=self.logprobs, prompt_logprobs=self.echo and self.logprobs is not None)


def _parse_prompt(prompt: Any) -> str | tuple[int, ...]:
    if isinstance(prompt, str):
        return check_unicode(prompt)
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        return tuple(prompt)
    raise ValueError("must be a string, a list of token ids, or a list of those")


class ChatBody(GenerationBody, TemplateOptions):
    """The body of `/v1/chat/completions`."""

    messages: Messages
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: Tools = Field(default=[])
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @property
    def has_schema(self) -> bool:
        """Whether a schema holds all of the reply but its thought."""
        return self.response_format.type != "text" or self.tool_choice not in ("auto", "none")

    @property
    def callable_tools(self) -> list[Tool]:
        """The tools that `tool_choice` lets the model call."""
        choice = self.tool_choice
        if isinstance(choice, NamedChoice):
            return [tool for tool in self.tools if tool.function.name == choice.function.name]
        return [] if choice == "none" else self.tools

    @property
    def schema_param(self) -> str:
        has_format = self.tool_choice in ("auto", "none") and self.response_format.type != "text"
        return "response_format" if has_format else "tools"

    @cached_property
    def calls_key(self) -> str:
        """The key under which the reply has its calls, or "" if they are bare."""
        answer = self.response_format.to_schema() if self.tool_choice == "auto" else None
        return "" if answer is None else calls_key(answer)

    def to_prompt(self) -> Prompt:
        tools = "" if self.tool_choice == "none" else write_tools(self.tools)
        return self.to_chat(self.messages, tools)

    def to_sampling(self) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "top_logprobs needs logprobs to be true")
        sampling = super().to_sampling()
        # A schema for the whole reply already covers the arguments of strict tools.
        strict_schemas = {} if sampling.schema else strict_argument_schemas(self.callable_tools)
        logprobs = self.top_logprobs if self.logprobs else None
        return replace(sampling, logprobs=logprobs, call_schemas=write_schema(strict_schemas or None, "tools"))

    def _output_schema(self) -> Schema | None:
        tools = self.callable_tools
        answer = super()._output_schema()
        if self.tool_choice not in ("auto", "none"):
            if not tools:
                raise InvalidRequest("tool_choice", "tool_choice asks for a tool that is not in tools")
            return calls_schema(tools, parallel=self.parallel_tool_calls and self.tool_choice == "required")
        if tools and answer is not None:
            return calls_schema(tools, parallel=self.parallel_tool_calls, answer=answer)
        return answer


class TokenizeBody(Body, TemplateOptions):
    """The body of `/tokenize`."""

    prompt: Text | None = None
    messages: Messages | None = None
    tools: Tools = Field(default=[])
    add_special_tokens: bool | None = None

    def to_prompt(self) -> Prompt:
        if self.prompt is not None and self.messages is None and not self.tools:
            return BareText(self.prompt) if self.add_special_tokens is False else self.prompt
        if self.add_special_tokens:
            raise InvalidRequest(
                "add_special_tokens", "add_special_tokens is for a prompt; a chat template adds its own"
            )
        if self.prompt is None and self.messages is not None:
            return self.to_chat(self.messages, write_tools(self.tools))
        raise InvalidRequest("prompt", "send either prompt, or messages and their tools")


class DetokenizeBody(Body):
    """The body of `/detokenize`."""

    tokens: list[int] = Field(fail_fast=True)

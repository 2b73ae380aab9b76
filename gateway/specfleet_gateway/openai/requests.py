"""OpenAI request bodies, and what they mean as a prompt and a `Sampling`."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, field_validator

from specfleet_api.generation import (
    MAX_LISTED_TOKENS,
    MAX_MESSAGE_PARTS,
    MAX_TOP_LOGPROBS,
    MODEL_DEFAULTS,
    BareText,
    InvalidRequest,
    Prompt,
    Sampling,
)
from specfleet_gateway.openai.conversation import Messages, to_chat
from specfleet_gateway.openai.fields import Object, Text, TokenLimit, check_unicode
from specfleet_gateway.openai.tools import (
    NamedChoice,
    ResponseFormat,
    Schema,
    Tool,
    Tools,
    argument_schemas,
    calls_schema,
    write_schema,
    write_tools,
)
from specfleet_gateway.openai.unsupported import refuse_unsupported

MAX_CHOICES = 128


class Body(Object):
    model: str = ""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            data = json.loads(raw)
        except RecursionError:
            raise InvalidRequest("body", "the body is nested too deeply") from None
        except ValueError as error:
            raise InvalidRequest("body", f"the body is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise InvalidRequest("body", "the body must be a JSON object")
        refuse_unsupported(data, cls.model_fields)
        _refuse_crowded(data.get("messages"))
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            field, *rest = first["loc"]
            path = str(field) + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in rest)
            value = "" if first["type"] in ("missing", "value_error") else f", not {first['input']!r:.80}"
            raise InvalidRequest(str(field), f"{path}: {first['msg'].removeprefix('Value error, ')}{value}") from None


def _refuse_crowded(messages: Any) -> None:
    """Validation runs on the event loop, and its time goes by the number of objects."""
    if isinstance(messages, list):
        contents = (each.get(key) for each in messages if isinstance(each, dict) for key in ("content", "tool_calls"))
        count = len(messages) + sum(len(content) for content in contents if isinstance(content, list))
        if count > MAX_MESSAGE_PARTS:
            raise InvalidRequest(
                "messages", f"messages has {count} messages and parts; the limit is {MAX_MESSAGE_PARTS}"
            )


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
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
    cache_salt: Text = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _not_crowded(cls, bias: Any) -> Any:
        if isinstance(bias, dict) and len(bias) > MAX_LISTED_TOKENS:
            raise ValueError(f"must have at most {MAX_LISTED_TOKENS} tokens")
        return bias

    @property
    def schema_param(self) -> str:
        """The parameter that `Sampling.schema` comes from."""
        return "response_format"

    def to_prompt(self) -> Prompt:
        """The first."""
        raise NotImplementedError

    def to_prompts(self) -> list[Prompt]:
        return [self.to_prompt()]

    def to_sampling(self) -> Sampling:
        alike = (*MODEL_DEFAULTS, "presence_penalty", "frequency_penalty", "seed", "min_tokens", "ignore_eos")
        return Sampling(
            **{name: getattr(self, name) for name in alike},
            logit_bias=tuple((int(token), bias) for token, bias in self.logit_bias.items()),
            stop=tuple(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            max_tokens=self.max_completion_tokens or self.max_tokens or self.default_max_tokens,
            schema=write_schema(self._schema(), self.schema_param),
            unset=frozenset(MODEL_DEFAULTS) - self.model_fields_set,
        )

    def _schema(self) -> Schema | None:
        return self.response_format.to_schema()


class CompletionBody(GenerationBody):
    default_max_tokens = 16

    prompt: str | tuple[int, ...] | list[str | tuple[int, ...]]
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: int | None = None

    @field_validator("prompt", mode="plain")
    @classmethod
    def _prompts(cls, prompt: Any) -> str | tuple[int, ...] | list[str | tuple[int, ...]]:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return _one_prompt(prompt)
        if len(prompt) > MAX_CHOICES:
            raise ValueError(f"must have at most {MAX_CHOICES} prompts")
        return list(map(_one_prompt, prompt)) if len(prompt) > 1 else _one_prompt(prompt[0])

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_absent(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @property
    def only_echo(self) -> bool:
        return self.max_tokens == 0 and not self.max_completion_tokens

    def to_prompt(self) -> Prompt:
        return self.to_prompts()[0]

    def to_prompts(self) -> list[Prompt]:
        prompts = self.prompt if isinstance(self.prompt, list) else [self.prompt]
        return [BareText(each) if isinstance(each, str) and not self.add_special_tokens else each for each in prompts]

    def to_sampling(self) -> Sampling:
        if self.only_echo and not self.echo:
            raise InvalidRequest("max_tokens", "max_tokens must be at least 1, unless echo is true")
        if self.n * len(self.to_prompts()) > MAX_CHOICES:
            raise InvalidRequest("n", f"n times the number of prompts must be at most {MAX_CHOICES}")
        sampling = replace(super().to_sampling(), max_tokens=1) if self.only_echo else super().to_sampling()
        return replace(sampling, logprobs=self.logprobs, prompt_logprobs=self.echo and self.logprobs is not None)


def _one_prompt(prompt: Any) -> str | tuple[int, ...]:
    if isinstance(prompt, str):
        return check_unicode(prompt)
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        return tuple(prompt)
    raise ValueError("must be a string, a list of token ids, or a list of those")


class ChatBody(GenerationBody):
    messages: Messages
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: Tools = Field(default=[])
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(choice := self.tool_choice, NamedChoice):
            return [tool for tool in self.tools if tool.function.name == choice.function.name]
        return [] if choice == "none" else self.tools

    @property
    def schema_param(self) -> str:
        answers = self.tool_choice in ("auto", "none") and self.response_format.type != "text"
        return "response_format" if answers else "tools"

    def to_prompt(self) -> Prompt:
        return to_chat(self.messages, "" if self.tool_choice == "none" else write_tools(self.tools))

    def to_sampling(self) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "top_logprobs needs logprobs to be true")
        sampling = super().to_sampling()
        strict = None if sampling.schema else argument_schemas(self.callable_tools) or None
        logprobs = self.top_logprobs if self.logprobs else None
        return replace(sampling, logprobs=logprobs, call_schemas=write_schema(strict, "tools"))

    def _schema(self) -> Schema | None:
        tools, answer = self.callable_tools, super()._schema()
        if self.tool_choice not in ("auto", "none"):
            if not tools:
                raise InvalidRequest("tool_choice", "tool_choice asks for a tool that is not in tools")
            return calls_schema(tools, self.parallel_tool_calls and self.tool_choice == "required")
        return calls_schema(tools, self.parallel_tool_calls, answer) if tools and answer is not None else answer


class TokenizeBody(Body):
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
            return to_chat(self.messages, write_tools(self.tools))
        raise InvalidRequest("prompt", "send either prompt, or messages and their tools")


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)

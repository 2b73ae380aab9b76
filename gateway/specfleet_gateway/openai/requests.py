"""Validates OpenAI request bodies, and converts them to a `Request` for each choice."""

import hashlib
import json
import secrets
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator

from specfleet_api.cache_scope import END_USER_FIELDS
from specfleet_api.generation import (
    MAX_LISTED_TOKENS,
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
from specfleet_gateway.openai.body import Body
from specfleet_gateway.openai.conversation import Messages, TemplateOptions
from specfleet_gateway.openai.fields import StrictModel, Text, TokenLimit, check_unicode
from specfleet_gateway.openai.structured_outputs import StructuredOutputs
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

MAX_CHOICES = 128
"""The limit on `n` times the number of prompts."""


class StreamOptions(StrictModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    @property
    def usage_on_every_event(self) -> bool:
        refuses_usage = "include_usage" in self.model_fields_set and not self.include_usage
        return self.continuous_usage_stats and not refuses_usage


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
    structured_outputs: StructuredOutputs = StructuredOutputs()
    thinking_token_budget: int = Field(default=-1, ge=-1)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str = Field(default="", pattern=r"^[!-~]{0,128}$")

    @classmethod
    def from_object(cls, data: dict[str, Any]) -> Self:
        body = super().from_object(data)
        if data.get("stream_options") and not body.stream:
            raise InvalidRequest("stream_options", "stream_options needs stream to be true")
        if body.prompt_logprobs is not None and body.stream:
            raise InvalidRequest("prompt_logprobs", "prompt_logprobs cannot be streamed")
        if body.structured_outputs.is_set:
            if body.response_format.type != "text":
                raise InvalidRequest("structured_outputs", "send either structured_outputs or response_format")
            body.response_format = body.structured_outputs.to_response_format()
        return body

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
        return "structured_outputs" if self.structured_outputs.is_set else "response_format"

    @property
    def output_logprobs(self) -> int | None:
        """How many alternatives the reply shows for each token, or None if it shows no log probabilities."""
        raise NotImplementedError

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
        schema = write_schema(self._output_schema(), self.schema_param)
        syntax, text = self.structured_outputs.text_constraint() or ("json", schema)
        # The engine has one count for the prompt and the output, so each is cut to its own when it is written.
        counts = [count for count in (self.output_logprobs, self.prompt_logprobs) if count is not None]
        return Sampling(
            **{name: getattr(self, name) for name in same_names},
            logit_bias=tuple((int(token), bias) for token, bias in self.logit_bias.items()),
            stop=tuple(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            max_tokens=self.max_completion_tokens or self.max_tokens or self.default_max_tokens,
            schema=text,
            schema_syntax=syntax,
            thinking_token_budget=None if self.thinking_token_budget < 0 else self.thinking_token_budget,
            logprobs=max(counts, default=None),
            prompt_logprobs=self.prompt_logprobs is not None,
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
    truncate_prompt_tokens: TokenLimit | None = None
    truncation_side: Literal["left", "right"] = "left"
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)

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
    def output_logprobs(self) -> int | None:
        return self.logprobs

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
        return replace(sampling, prompt_logprobs=True) if self.echo and self.logprobs is not None else sampling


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
        has_format = self.response_format.type != "text" or self.structured_outputs.is_set
        return has_format or self.tool_choice not in ("auto", "none")

    @property
    def output_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def callable_tools(self) -> list[Tool]:
        """The tools that `tool_choice` lets the model call."""
        choice = self.tool_choice
        if isinstance(choice, NamedChoice):
            return [tool for tool in self.tools if tool.function.name == choice.function.name]
        return [] if choice == "none" else self.tools

    @property
    def schema_param(self) -> str:
        return super().schema_param if self.tool_choice in ("auto", "none") and self.has_schema else "tools"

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
        if self.callable_tools and self.structured_outputs.text_constraint():
            raise InvalidRequest("structured_outputs", "with tools, structured_outputs takes only json or json_object")
        sampling = super().to_sampling()
        # A schema for the whole reply already covers the arguments of strict tools.
        strict_schemas = {} if sampling.schema else strict_argument_schemas(self.callable_tools)
        return replace(sampling, call_schemas=write_schema(strict_schemas or None, "tools"))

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
    return_token_strs: bool = False

    def to_prompt(self) -> Prompt:
        if self.prompt is not None and self.messages is None and not self.tools:
            return BareText(self.prompt) if self.add_special_tokens is False else self.prompt
        if self.prompt is None and self.messages is not None:
            return self.to_chat(self.messages, write_tools(self.tools))
        raise InvalidRequest("prompt", "send either prompt, or messages and their tools")


class DetokenizeBody(Body):
    """The body of `/detokenize`."""

    tokens: list[int] = Field(fail_fast=True)

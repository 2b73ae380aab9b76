"""OpenAI request bodies, and what they mean as a prompt and a `Sampling`."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from specfleet_api.generation import Chat, InvalidRequest, Message, Prompt, Sampling

MAX_MESSAGE_PARTS = 4096

NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "web_search_options": (),
    "store": (False,),
    # vLLM's additions, which its clients send to any compatible server.
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "prompt_logprobs": (),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "use_beam_search": (False,),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}
"""Parameters that are not implemented, with the values that ask for nothing. Ignoring another would mislead."""


def _check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start} is a lone surrogate, which is not text") from None
    return text


Text = Annotated[str, AfterValidator(_check_unicode)]
TokenLimit = Annotated[int, Field(ge=1, lt=2**31)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be an object")
        return {key: value for key, value in data.items() if value is not None}


class Body(_Object):
    model: str = ""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            data = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest("body", f"the body is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise InvalidRequest("body", "the body must be a JSON object")
        _refuse_unimplemented(data)
        _refuse_crowded(data.get("messages"))
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            field, *rest = first["loc"]
            path = str(field) + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in rest)
            value = "" if first["type"] in ("missing", "value_error") else f", not {first['input']!r:.80}"
            raise InvalidRequest(str(field), f"{path}: {first['msg'].removeprefix('Value error, ')}{value}") from None


def _refuse_unimplemented(data: dict[str, Any]) -> None:
    for param, neutrals in NEUTRAL_VALUES.items():
        value = data.get(param)
        # 0 == False in Python, but `logprobs: 0` asks for something.
        if value is None or any(value == n and isinstance(value, bool) == isinstance(n, bool) for n in neutrals):
            continue
        remedy = f" or send {json.dumps(neutrals[0])}" if neutrals else ""
        raise InvalidRequest(param, f"{param} is not supported; leave it out{remedy}")


def _refuse_crowded(messages: Any) -> None:
    """Validation runs on the event loop, and its time goes by the number of objects."""
    if isinstance(messages, list):
        contents = (message.get("content") for message in messages if isinstance(message, dict))
        count = len(messages) + sum(len(content) for content in contents if isinstance(content, list))
        if count > MAX_MESSAGE_PARTS:
            raise InvalidRequest(
                "messages", f"messages has {count} messages and parts; the limit is {MAX_MESSAGE_PARTS}"
            )


class _Part(_Object):
    type: Literal["text"]
    text: Text


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Part] = Field(default=[], fail_fast=True)
    tool_calls: list[Any] = []

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("must be a string or a list of text parts")
        return [{"type": "text", "text": _check_unicode(content)}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tool_calls:
            raise ValueError("tool_calls are not supported")
        if not self.content and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


Messages = Annotated[list[_Message], Field(min_length=1, fail_fast=True)]


def _chat(messages: list[_Message]) -> Chat:
    # `developer` is OpenAI's newer name for `system`, which is the one that chat templates know.
    return Chat(
        tuple(
            Message("system" if m.role == "developer" else m.role, "\n".join(part.text for part in m.content))
            for m in messages
        )
    )


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    default_max_tokens: ClassVar[int | None] = None

    temperature: float = Sampling.temperature
    top_p: float = Sampling.top_p
    top_k: int = Sampling.top_k
    seed: int | None = None
    stop: list[Text] = Field(default=[], fail_fast=True)
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    ignore_eos: bool = False
    cache_salt: Text = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def to_prompt(self) -> Prompt:
        raise NotImplementedError

    def to_sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            stop=tuple(self.stop),
            max_tokens=self.max_completion_tokens or self.max_tokens or self.default_max_tokens,
            ignore_eos=self.ignore_eos,
        )


class CompletionBody(GenerationBody):
    default_max_tokens = 16

    prompt: str | tuple[int, ...]

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> str | tuple[int, ...]:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str):
            return _check_unicode(prompt)
        if isinstance(prompt, list) and all(type(token) is int for token in prompt):
            return tuple(prompt)
        raise ValueError("must be one string or one list of token ids; send a request for each prompt")

    def to_prompt(self) -> Prompt:
        return self.prompt


class ChatBody(GenerationBody):
    messages: Messages

    def to_prompt(self) -> Prompt:
        return _chat(self.messages)


class TokenizeBody(Body):
    prompt: Text | None = None
    messages: Messages | None = None

    def to_prompt(self) -> Prompt:
        if self.prompt is not None and self.messages is None:
            return self.prompt
        if self.prompt is None and self.messages is not None:
            return _chat(self.messages)
        raise InvalidRequest("prompt", "send either prompt or messages")


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)

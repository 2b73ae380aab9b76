"""The base of a request body that is translated to that of a chat completion."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

from specfleet_api.generation import InvalidRequest
from specfleet_gateway.openai.body import Body
from specfleet_gateway.openai.choices import Json
from specfleet_gateway.openai.fields import StrictModel
from specfleet_gateway.openai.requests import ChatBody
from specfleet_gateway.translation.fields import JsonObject


class _ChatParameters(StrictModel):
    """Parameters that keep the name and meaning which they have in a chat completion. `ChatBody` checks the values."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: JsonObject | None = None
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    thinking_token_budget: int | None = None
    priority: int | None = None
    cache_salt: str | None = None
    store: Literal[False] | None = None
    stream: bool = False


class TranslatedBody(Body, _ChatParameters):
    """The body of another API's request. All limits and rules apply to the chat completion that it becomes."""

    own_names: ClassVar[Mapping[str, str]] = {}
    """This API's names for parameters of a chat completion."""

    def to_chat_body(self) -> ChatBody:
        same = {name: getattr(self, name) for name in _ChatParameters.model_fields}
        usage = {"stream_options": {"continuous_usage_stats": True}} if self.stream else {}
        return ChatBody.from_object(same | usage | {"model": self.model} | self._chat_fields())

    def _chat_fields(self) -> dict[str, Any]:
        """Returns the chat completion's fields that this API names or shapes differently. None counts as absent."""
        raise NotImplementedError

    @classmethod
    def in_own_words(cls, error: InvalidRequest) -> InvalidRequest:
        """Returns an error about the chat completion, with the name of the parameter that the client sent."""
        name = cls.own_names.get(error.param, error.param)
        message = str(error)
        if error.param == "tools":  # Only a chat completion has a tool's fields under `function`.
            message = message.replace("].function.", "].", 1)
        if "_" in error.param or message.startswith(error.param):  # Otherwise it is a word of a sentence.
            message = message.replace(error.param, name)
        return type(error)(name, message)

    @classmethod
    @contextmanager
    def own_errors(cls) -> Iterator[None]:
        """Raises any `InvalidRequest` of the block in this API's words."""
        try:
            yield
        except InvalidRequest as error:
            raise cls.in_own_words(error) from None


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool) -> Json:
    """Returns a tool as a chat completion has it."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}

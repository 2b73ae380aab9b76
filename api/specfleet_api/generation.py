"""A request for tokens and its replies, as every layer passes them."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from specfleet_store.tenants import NO_TENANT, Tenant

MAX_MESSAGE_PARTS = 4096
MAX_TOOLS = 128
TOOL_NAME = r"[A-Za-z0-9_.:-]{1,128}"
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 1024
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 1_000_000
"""The most log probabilities in a prompt, or in a reply that is not streamed. Each top alternative counts too."""
MAX_SCHEMA_CHARS = 65_536
MAX_JSON_DEPTH = 64
_SALT_CHARS = 256
SCHEMA_SYNTAXES = ("json", "regex", "gbnf")
MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
"""The fields of `Sampling` that a model's generation config can set."""


class InvalidRequest(ValueError):
    """The request can never succeed. `param` names the field at fault."""

    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLong(InvalidRequest):
    """The prompt leaves no room for a reply in the model's context."""

    CODE = "context_length_exceeded"

    @classmethod
    def of(cls, param: str, limit_tokens: int, prompt_tokens: int | None = None) -> "PromptTooLong":
        """Words it as OpenAI does, since clients match the text. `prompt_tokens` is None if they were not counted."""
        count = f"over {limit_tokens}" if prompt_tokens is None else prompt_tokens
        message = f"This model's maximum context length is {limit_tokens} tokens. However, your {param} resulted in"
        return cls(param, f"{message} {count} tokens. Please reduce the length of the {param}.")


class Overloaded(Exception):
    """The queue is full; the same request may succeed later."""


class Unavailable(Exception):
    """The server is loading, draining or has failed; another replica may serve the request."""


class RequestFailed(Exception):
    """The engine raised in its work on this request, and serves the others on."""


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"


@dataclass(frozen=True)
class Sampling:
    """A request's sampling parameters. A value out of range raises `InvalidRequest`."""

    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 or -1 keeps every token."""
    seed: int | None = None
    """Without one, the engine picks one at random."""
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    """Without it, the output may fill the context. The context's end also cuts a larger value short."""
    ignore_eos: bool = False
    min_p: float = 0.0
    """Drops the tokens with less than this share of the likeliest one's probability."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """This and `presence_penalty` apply to the tokens of the output."""
    repetition_penalty: float = 1.0
    """Applies to the tokens of the prompt too."""
    min_tokens: int = 0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    schema: str = ""
    """A JSON schema, as text, that the output must meet."""
    logprobs: int | None = None
    """Asks for each output token's log probability, and for those of so many of the likeliest."""
    prompt_logprobs: bool = False
    """The same for the prompt's tokens."""
    choice: int = 0
    """The index among a request's `n` choices. Requests that differ only in this sample independently from one seed."""
    unset: frozenset[str] = frozenset()
    """Those of `MODEL_DEFAULTS` that the model's own defaults replace."""
    call_schemas: str = ""
    """A JSON object, as text, with a schema for some tools' names. Only their calls' arguments are held to it."""
    reply_format: str = ""
    """How the reply marks its thought and its calls. If it is empty, an engine takes a chat's from the template."""
    schema_syntax: str = "json"
    """With `regex` or `gbnf`, `schema` is a regular expression or a grammar in place of a JSON schema."""
    thinking_token_budget: int | None = None
    """A thought that is still open after so many output tokens is closed."""

    def __post_init__(self) -> None:
        stops_fit = len(self.stop) <= MAX_STOPS and all(0 < len(s) <= MAX_STOP_CHARS for s in self.stop)
        biases_fit = len(self.logit_bias) <= MAX_LISTED_TOKENS and all(abs(b) <= 100 for _, b in self.logit_bias)
        for param, holds, rule in (
            ("temperature", math.isfinite(self.temperature) and 0 <= self.temperature <= 2, "from 0 to 2"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("top_k", -1 <= self.top_k < 2**31, "a count of tokens, or 0 or -1 for all"),
            ("seed", self.seed is None or -(2**63) <= self.seed < 2**63, "a signed 64-bit integer"),
            ("max_tokens", self.max_tokens is None or 1 <= self.max_tokens < 2**31, "from 1 to 2147483647"),
            ("stop", stops_fit, f"at most {MAX_STOPS} strings of 1 to {MAX_STOP_CHARS} characters"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("presence_penalty", abs(self.presence_penalty) <= 2, "from -2 to 2"),
            ("frequency_penalty", abs(self.frequency_penalty) <= 2, "from -2 to 2"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
            ("min_tokens", 0 <= self.min_tokens <= (self.max_tokens or 2**31 - 1), "from 0 to max_tokens"),
            ("logit_bias", biases_fit, f"at most {MAX_LISTED_TOKENS} tokens, each with a bias from -100 to 100"),
            ("stop_token_ids", len(self.stop_token_ids) <= MAX_LISTED_TOKENS, f"at most {MAX_LISTED_TOKENS} tokens"),
            ("schema", len(self.schema) <= MAX_SCHEMA_CHARS, f"at most {MAX_SCHEMA_CHARS} characters"),
            ("call_schemas", len(self.call_schemas) <= MAX_SCHEMA_CHARS, f"at most {MAX_SCHEMA_CHARS} characters"),
            ("call_schemas", not (self.call_schemas and self.schema), "empty with a schema"),
            ("logprobs", 0 <= (self.logprobs or 0) <= MAX_TOP_LOGPROBS, f"from 0 to {MAX_TOP_LOGPROBS}"),
            ("prompt_logprobs", self.logprobs is not None or not self.prompt_logprobs, "false without logprobs"),
            ("schema_syntax", self.schema_syntax in SCHEMA_SYNTAXES, " or ".join(SCHEMA_SYNTAXES)),
            ("thinking_token_budget", 0 <= (self.thinking_token_budget or 0) < 2**31, "from 0 to 2147483647"),
            ("choice", 0 <= self.choice < 2**31, "from 0 to 2147483647"),
        ):
            if not holds:
                raise InvalidRequest(param, f"{param} must be {rule}, not {getattr(self, param)!r:.80}")

    @property
    def has_grammar(self) -> bool:
        """Whether any of the output is constrained by a schema."""
        return bool(self.schema or self.call_schemas)


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON."""


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: str
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    """The call that a `tool` message answers."""
    reasoning: str = ""
    """The thought that came before an `assistant` message. The chat template decides whether the model sees it."""
    name: str = ""
    """Who wrote it, for a template that shows that."""


@dataclass(frozen=True)
class Chat:
    """A conversation, for the model's chat template to turn into a prompt."""

    messages: tuple[Message, ...]
    tools: str = ""
    """OpenAI's list of tools, as JSON."""
    thinking: bool | None = None
    """The template's `enable_thinking`. None leaves the template's default."""
    reasoning_effort: str = ""
    """The template's variable of that name, if it is set."""
    template_kwargs: str = ""
    """A JSON object, as text, of further variables for the template. They override the two above."""
    documents: str = ""
    """A JSON list, as text, of objects for a template that cites sources."""
    add_generation_prompt: bool = True
    """Whether the prompt ends with the start of a new `assistant` message."""
    continue_final_message: bool = False
    """Whether the prompt ends inside the last message, for the model to go on with. No new message is then begun."""
    add_special_tokens: bool = False
    """Whether the tokenizer adds its own tokens, such as one that starts a text, to what the template writes."""

    def texts(self) -> list[str]:
        """All that the template is given, in about its order."""
        texts = [self.tools] if self.tools else []
        for message in self.messages:
            texts += (message.role, message.content, *(text for call in message.tool_calls for text in call))
            texts += filter(None, (message.tool_call_id, message.reasoning, message.name))
        return [*texts, *filter(None, (self.template_kwargs, self.documents))]


class BareText(str):
    """A prompt to which the tokenizer adds no token of its own, such as one that starts the text."""


Prompt = str | Chat | tuple[int, ...]
"""Text as it stands, a conversation for the model's chat template, or token ids."""


@dataclass(frozen=True)
class Origin:
    """What ties a request's logs and spans together, from the client to the engine."""

    request_id: str = ""
    traceparent: str = ""


@dataclass(frozen=True)
class Request:
    """A prompt to continue, and how to sample its continuation."""

    id: str
    """Unique among the requests that one engine holds."""
    prompt: Prompt
    sampling: Sampling = field(default_factory=Sampling)
    generated: tuple[int, ...] = ()
    """Tokens that an earlier run gave. They count as output, and the reply goes on after them."""
    fingerprint: str = ""
    """The model that gave `generated`. If it is set, any other model refuses the request."""
    cache_salt: str = ""
    """Requests reuse each other's work only if their salts are equal."""
    origin: Origin = Origin()
    model: str = ""
    """The name that the client gave, if any."""
    priority: int = 0
    """Lower goes first, among the requests of one tenant."""
    caller: str = ""
    """Requests with the same one, such as the choices of one HTTP request, share one turn of the scheduler.

    If it is empty, the request is its own caller.
    """
    end_user: str = ""
    """If it is set, other end users share only the work on the leading system messages and the tools."""
    store: bool = True
    """If it is false, an engine does not capture the reply."""
    adapter: str = ""
    """The digest of the LoRA adapter that `model` names, once an engine or a gateway has looked that up."""
    tenant: Tenant = NO_TENANT
    """Set by an endpoint from the client's key, and never by the client."""

    def __post_init__(self) -> None:
        if not -(2**63) <= self.priority < 2**63:
            raise InvalidRequest("priority", f"priority must be a signed 64-bit integer, not {self.priority!r:.80}")


def short_salt(salt: str) -> str:
    """Replaces a long cache salt with its digest, since each of a request's choices carries a copy."""
    return salt if len(salt) <= _SALT_CHARS else hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()


class Logprob(NamedTuple):
    """A token's log probability, from the target's own logits before temperature, penalties and masks."""

    token: int
    data: bytes
    """The token's text in UTF-8, which may be part of a character."""
    value: float | None
    """None for a prompt's first token."""
    top: tuple["Logprob", ...] = ()
    rank: int = 0
    """For a prompt's token, 1 plus the number of likelier ones. Otherwise 0."""


@dataclass(frozen=True)
class Resolved:
    """What an engine made of a request with its model's files. Another can resume the reply by it, whatever its own."""

    prompt: tuple[int, ...]
    """The prompt, after the chat template and the tokenizer."""
    sampling: Sampling
    """With the model's defaults filled in."""
    end_tokens: frozenset[int]
    """All that end the reply: the request's `stop_token_ids`, and the model's own unless it has `ignore_eos`."""


@dataclass(unsafe_hash=True)  # A frozen one takes five times as long to make, and a step makes one for each request.
class Chunk:
    """What one step added to a reply. `text` may lag `token_ids`, inside a character or a possible stop string."""

    request_id: str
    token_ids: tuple[int, ...]
    text: str
    prompt_tokens: int
    completion_tokens: int
    """All output so far, `Request.generated` included."""
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    """Of the prompt, those that came from the prefix cache."""
    fingerprint: str = ""
    model: str = ""
    """Both are set by a gateway, whose replicas differ during a rollout, and by an engine for an adapter's reply."""
    logprobs: tuple[Logprob, ...] = ()
    """If they were asked for, one for each of `token_ids`."""
    prompt_logprobs: tuple[Logprob, ...] = ()
    """On the chunk with the first token."""
    in_thought: bool = False
    """Whether the prompt ends inside an open thought, so that the reply begins in it."""
    reply_format: str = ""
    """That of `Sampling`, as the engine has filled it in."""
    reasoning_tokens: int = 0
    """Of a chat's `completion_tokens`, those in the thought and its tags."""
    resolved: Resolved | None = field(default=None, compare=False, repr=False)
    """On an engine's chunk with the first token."""
    stop_string: str = ""
    """On the last chunk: the string of `Sampling.stop` that ended the reply, if one did."""


@dataclass(frozen=True)
class ModelInfo:
    """What a server says of the model that it serves."""

    name: str
    max_model_len: int
    """0 on a gateway that has yet to see a replica."""
    fingerprint: str
    """Changes with the target's weights, configuration and dtype; not with the draft or K."""
    others: tuple[str, ...] = ()
    """On a gateway: further models that its replicas run."""
    logits_fingerprint: str = ""
    """On an engine: like `fingerprint`, but it does not change with the model's end tokens."""
    adapters: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The digest of each LoRA adapter's weights, by the name that requests give for it."""
    pending_adapters: frozenset[str] = frozenset()
    """The names of the adapters that have yet to load."""

"""The types that describe a format. Every regular expression here must suit both Python and llguidance."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from specfleet_api.generation import TOOL_NAME

THOUGHT_GAP_LINES = 2
"""The most newlines between a thought and an answer to a regular expression or a grammar. Any more are the answer's."""


@dataclass(frozen=True, kw_only=True)
class ThoughtFormat:
    """The tags around the thought that a reply may begin with."""

    name: str
    start: str
    end: str
    markers: tuple[str, ...] = ()
    """The tokens in its tags. They stay in a reply's text even if they are special."""
    end_tokens: tuple[str, ...] = ()
    """Tokens that end a reply, though the model's configuration may not list them."""
    after_thought: str = r"\s{1,4}"
    """A regular expression for what may follow `end` under a JSON schema."""
    answer_header: str = ""
    """A regular expression for what must come before an answer, whether or not a thought has."""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A way to write tool calls."""

    name: str
    markers: tuple[str, ...] = ()
    """The tokens in its tags. They stay in a reply's text even if they are special."""
    end_tokens: tuple[str, ...] = ()
    """Tokens that end a reply, though the model's configuration may not list them."""
    short_ids: bool = False
    """Whether templates demand that a call's id be nine letters or digits."""
    write: Callable[[list[tuple[str, str]]], str] | None = None
    """Writes calls from their names and JSON arguments, for the templates of this format that cannot."""
    signature: tuple[str, ...] = ()
    """Texts by which to know such a template, without white space."""

    @property
    def before_name(self) -> str:
        """A regular expression for what comes right before a tool's name."""
        raise NotImplementedError

    @property
    def after_name(self) -> str:
        """A regular expression for what lies between the name and the arguments. It is empty if nothing does."""
        raise NotImplementedError

    def probe_pattern(self, name: str) -> str:
        """Returns a regular expression for the beginning of a call of `name` whose arguments are `{"x": 1}`."""
        raise NotImplementedError


_PROBE_JSON = r'\s*\{\s*"x"\s*:\s*1\s*\}'


@dataclass(frozen=True, kw_only=True)
class ObjectCalls(CallFormat):
    """A call is a JSON object with a name and arguments. It follows `start`, or begins the answer."""

    start: str = "<tool_call>"
    end: str = "</tool_call>"
    listed: bool = False
    """Whether one `start` is followed by a JSON list of all the calls."""
    bare: bool = False
    """Whether templates write a call without `start`, and with its arguments under `parameters`."""

    @property
    def before_name(self) -> str:
        return r'"name"\s*:\s*"'

    @property
    def after_name(self) -> str:
        return r'"\s*,\s*"(arguments|parameters)"\s*:'

    def probe_pattern(self, name: str) -> str:
        if self.bare:
            return rf'\{{\s*{self.before_name}{name}"\s*,\s*"parameters"\s*:{_PROBE_JSON}'
        bracket = r"\[\s*" if self.listed else ""
        return rf"{re.escape(self.start)}\s*{bracket}\{{\s*{self.before_name}{name}{self.after_name}{_PROBE_JSON}"


@dataclass(frozen=True, kw_only=True)
class ParameterTags:
    """Arguments that are each between tags. Strings have no quotes, so only the tool's schema tells the types."""

    start: str
    key: str
    """A regular expression for the rest up to the value. It has the group `key`, and may have `is_string`."""
    end: str
    padding: str = ""
    """What the template puts on both sides of a value."""


@dataclass(frozen=True, kw_only=True)
class QuotedStrings:
    """Arguments that are like JSON, but with bare keys, and with strings between two of `quote` and never escaped."""

    quote: str


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(CallFormat):
    """A call is `start`, the tool's name, `separator`, the arguments and `end`."""

    start: str
    separator: str = ""
    """A regular expression. No match of it may be the beginning of another."""
    arguments: ParameterTags | QuotedStrings | None = None
    """None stands for a JSON object. A strict tool's arguments are one in any format, since a grammar holds them."""
    end: str = ""
    outer_start: str = ""
    outer_end: str = ""
    """These two are around each call, or around all."""

    @property
    def before_name(self) -> str:
        return re.escape(self.start) + r"\s?"

    @property
    def after_name(self) -> str:
        return self.separator

    @property
    def header(self) -> re.Pattern[str]:
        """Matches a call up to its arguments, and has the group `name`."""
        after_name = self.separator or r"(?=[\s<{])"
        return re.compile(rf"({re.escape(self.outer_start)}\s*)?{self.before_name}(?P<name>{TOOL_NAME}){after_name}")

    def probe_pattern(self, name: str) -> str:
        match self.arguments:
            case ParameterTags(start=start, key=key):
                arguments = rf"\s*{re.escape(start)}{key}\s*1"
            case QuotedStrings():
                arguments = r"\{x:1\}"
            case None:
                arguments = _PROBE_JSON
        return rf"{re.escape(self.outer_start)}\s*{self.before_name}{name}{self.separator}{arguments}"

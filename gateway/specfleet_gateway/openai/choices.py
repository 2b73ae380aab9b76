"""Builds one element of a response's `choices` from the chunks of its request."""

from dataclasses import replace
from typing import Any

from specfleet_api.generation import Chunk, FinishReason, Logprob
from specfleet_gateway.openai.parsing.reply_parser import ReplyParser
from specfleet_gateway.openai.requests import ChatBody

Json = dict[str, Any]

_MIN_LOGPROB = -9999.0
"""JSON has no infinity, and OpenAI writes this in its place."""


class Choice:
    """Collects chunks with `add`. A stream calls `take` after each chunk, and a whole response once at the end."""

    def __init__(self, index: int, with_logprobs: bool) -> None:
        self.last_chunk: Chunk | None = None
        self._index = index
        self._with_logprobs = with_logprobs
        self._texts: list[str] = []
        self._logprobs: list[Logprob] = []

    def add(self, chunk: Chunk) -> None:
        self.last_chunk = chunk
        self._texts.append(chunk.text)
        self._logprobs += (*chunk.prompt_logprobs, *chunk.logprobs)

    def take(self) -> Json | None:
        """Returns what has been added since the last result, or None if there is nothing to show yet.

        Benchmark clients time any event with a choice as a token, so a choice is never written empty.
        """
        assert self.last_chunk
        text = "".join(self._texts)
        self._texts = []
        content = self._write(text, self.last_chunk.finish_reason)
        if content is None:
            return None
        logprobs = self._write_logprobs(self._logprobs) if self._with_logprobs else None
        self._logprobs = []
        if self.last_chunk.stop_string:
            content["stop_reason"] = self.last_chunk.stop_string
        return {"index": self._index, "logprobs": logprobs} | content

    def _write(self, text: str, finish_reason: FinishReason | None) -> Json | None:
        raise NotImplementedError

    def _write_logprobs(self, logprobs: list[Logprob]) -> Json:
        raise NotImplementedError


class TextChoice(Choice):
    """A choice of `/v1/completions`."""

    def __init__(self, index: int, with_logprobs: bool, only_echo: bool) -> None:
        """With `only_echo`, the one token that the engine generates in order to score the prompt is dropped."""
        super().__init__(index, with_logprobs)
        self._only_echo = only_echo
        self._offset_chars = 0

    def echo(self, prompt: str) -> None:
        self._texts.append(prompt)

    def add(self, chunk: Chunk) -> None:
        if self._only_echo:
            chunk = replace(chunk, text="", logprobs=(), completion_tokens=0, finish_reason=FinishReason.LENGTH)
        super().add(chunk)

    def _write(self, text: str, finish_reason: FinishReason | None) -> Json | None:
        return {"finish_reason": finish_reason, "text": text} if text or finish_reason else None

    def _write_logprobs(self, logprobs: list[Logprob]) -> Json:
        offsets = []
        for logprob in logprobs:
            offsets.append(self._offset_chars)
            # Counts the characters that start in the token: all bytes but UTF-8's continuation bytes, 10xxxxxx.
            self._offset_chars += sum(byte & 0xC0 != 0x80 for byte in logprob.data)
        return {
            "tokens": list(map(_token_text, logprobs)),
            "token_logprobs": list(map(_finite_value, logprobs)),
            "top_logprobs": list(map(_alternatives, logprobs)),
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    """A choice of `/v1/chat/completions`. The thought and the tool calls are moved out of the content."""

    def __init__(self, index: int, with_logprobs: bool, body: ChatBody) -> None:
        super().__init__(index, with_logprobs)
        self._body = body
        self._parser: ReplyParser | None = None
        self._role_sent = False

    def add(self, chunk: Chunk) -> None:
        self._parser = self._parser or ReplyParser(self._body, chunk)
        super().add(chunk)

    def _write(self, text: str, finish_reason: FinishReason | None) -> Json | None:
        assert self._parser
        reasoning, content, calls = self._parser.feed(text, finish_reason)
        if not self._body.include_reasoning:
            reasoning = ""
        if not (reasoning or content or calls or finish_reason):
            return None
        message: Json = {} if self._role_sent else {"role": "assistant"}
        self._role_sent = True
        message["content"] = None if not content and (reasoning or calls) else content
        if reasoning:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            if not self._body.stream:  # Only deltas have an index.
                calls = [{key: value for key, value in call.items() if key != "index"} for call in calls]
            message["tool_calls"] = calls
        ended_with_calls = finish_reason == FinishReason.STOP and self._parser.call_count
        message_key = "delta" if self._body.stream else "message"
        return {"finish_reason": "tool_calls" if ended_with_calls else finish_reason, message_key: message}

    def _write_logprobs(self, logprobs: list[Logprob]) -> Json:
        entries = [_chat_entry(logprob) | {"top_logprobs": list(map(_chat_entry, logprob.top))} for logprob in logprobs]
        return {"content": entries}


def _alternatives(logprob: Logprob) -> Json | None:
    """Returns the top tokens together with the chosen one, or None for a prompt's first token."""
    if logprob.value is None:
        return None
    return {_token_text(each): _finite_value(each) for each in (*logprob.top, logprob)}


def _chat_entry(logprob: Logprob) -> Json:
    return {"token": _token_text(logprob), "logprob": _finite_value(logprob), "bytes": list(logprob.data)}


def _token_text(logprob: Logprob) -> str:
    return logprob.data.decode(errors="backslashreplace")


def _finite_value(logprob: Logprob) -> float | None:
    return None if logprob.value is None else max(_MIN_LOGPROB, logprob.value)

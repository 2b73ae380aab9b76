"""One choice of an OpenAI reply, written from its chunks."""

from dataclasses import replace
from typing import Any

from specfleet_api.generation import Chunk, FinishReason, Logprob
from specfleet_gateway.openai.tool_parser import CallReader

Json = dict[str, Any]
_LEAST = -9999.0
"""JSON has no infinity, and OpenAI writes this."""


class Choice:
    """`add` takes chunks, and `take` writes what has come since it last wrote."""

    def __init__(self, index: int, scored: bool) -> None:
        self._index, self._scored = index, scored
        self.last: Chunk | None = None
        self._texts: list[str] = []
        self._logprobs: list[Logprob] = []

    def add(self, chunk: Chunk) -> None:
        self.last = chunk
        self._texts.append(chunk.text)
        self._logprobs += (*chunk.prompt_logprobs, *chunk.logprobs)

    def take(self) -> Json | None:
        """Benchmark clients time any event with a choice as a token, so none is written empty."""
        assert self.last
        text, self._texts = "".join(self._texts), []
        if (choice := self._write(text, self.last.finish_reason)) is None:
            return None
        logprobs, self._logprobs = self._write_logprobs(self._logprobs) if self._scored else None, []
        return {"index": self._index, "logprobs": logprobs} | choice

    def _write(self, text: str, reason: FinishReason | None) -> Json | None:
        raise NotImplementedError

    def _write_logprobs(self, logprobs: list[Logprob]) -> Json:
        raise NotImplementedError


class TextChoice(Choice):
    def __init__(self, index: int, scored: bool, only_echo: bool) -> None:
        super().__init__(index, scored)
        self._only_echo, self._offset = only_echo, 0

    def echo(self, prompt: str) -> None:
        self._texts.append(prompt)

    def add(self, chunk: Chunk) -> None:
        if self._only_echo:
            chunk = replace(chunk, text="", logprobs=(), completion_tokens=0, finish_reason=FinishReason.LENGTH)
        super().add(chunk)

    def _write(self, text: str, reason: FinishReason | None) -> Json | None:
        return {"finish_reason": reason, "text": text} if text or reason else None

    def _write_logprobs(self, logprobs: list[Logprob]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in each.data)  # the characters that start in it
        return {
            "tokens": list(map(_name, logprobs)),
            "token_logprobs": list(map(_value, logprobs)),
            "top_logprobs": [
                None if each.value is None else {_name(top): _value(top) for top in (*each.top, each)}
                for each in logprobs
            ],
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    def __init__(self, index: int, scored: bool, streamed: bool, calls: CallReader | None) -> None:
        super().__init__(index, scored)
        self._streamed, self._calls, self._begun = streamed, calls, False

    def _write(self, text: str, reason: FinishReason | None) -> Json | None:
        text, calls = self._calls.read(text, last=bool(reason)) if self._calls else (text, [])
        if not (text or calls or reason):
            return None
        message: Json = {"content": text} if self._begun else {"role": "assistant", "content": text}
        self._begun = True
        if calls:
            whole = [{key: value for key, value in call.items() if key != "index"} for call in calls]
            message |= {"content": text or None, "tool_calls": calls if self._streamed else whole}
        called = reason == FinishReason.STOP and self._calls and self._calls.count
        return {"finish_reason": "tool_calls" if called else reason, "delta" if self._streamed else "message": message}

    def _write_logprobs(self, logprobs: list[Logprob]) -> Json:
        return {"content": [_entry(each) | {"top_logprobs": list(map(_entry, each.top))} for each in logprobs]}


def _entry(logprob: Logprob) -> Json:
    return {"token": _name(logprob), "logprob": _value(logprob), "bytes": list(logprob.data)}


def _name(logprob: Logprob) -> str:
    return logprob.data.decode(errors="backslashreplace")


def _value(logprob: Logprob) -> float | None:
    return None if logprob.value is None else max(_LEAST, logprob.value)

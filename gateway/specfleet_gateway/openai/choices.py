"""Builds one element of a response's `choices` from the chunks of its request."""

from dataclasses import replace
from typing import Any

from specfleet_api.generation import Chunk, FinishReason, Logprob
from specfleet_gateway.openai.logprob_writer import LogprobWriter, finite_value
from specfleet_gateway.openai.parsing.reply_parser import ReplyParser
from specfleet_gateway.openai.requests import ChatBody, CompletionBody, GenerationBody

Json = dict[str, Any]


class Choice:
    """Collects chunks with `add`. A stream calls `take` after each chunk, and a whole response once at the end."""

    def __init__(self, index: int, with_logprobs: bool, body: GenerationBody) -> None:
        self.last_chunk: Chunk | None = None
        self.prompt_token_ids: list[int] | None = None
        """If they are set, the next result has them."""
        self._options = body
        self._logprob_writer = LogprobWriter(body.output_logprobs or 0, as_ids=body.return_tokens_as_token_ids)
        self._prompt_logprobs: tuple[Logprob, ...] = ()
        self._token_ids: list[int] = []
        self._index = index
        self._with_logprobs = with_logprobs
        self._texts: list[str] = []
        self._logprobs: list[Logprob] = []

    def add(self, chunk: Chunk) -> None:
        self.last_chunk = chunk
        self._texts.append(chunk.text)
        if self._options.include_stop_str_in_output:
            self._texts.append(chunk.stop_string)
        if self._with_logprobs:
            self._logprobs += chunk.logprobs
        if self._options.prompt_logprobs is not None:
            self._prompt_logprobs += chunk.prompt_logprobs
        if self._options.return_token_ids:
            self._token_ids += chunk.token_ids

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
        return {"index": self._index, "logprobs": logprobs} | content | self._take_additions(self.last_chunk)

    def _take_additions(self, chunk: Chunk) -> Json:
        """Returns the fields that vLLM adds to a choice."""
        options = self._options
        additions: Json = {}
        if chunk.finish_reason:
            stop_tokens = [token for token in chunk.token_ids[-1:] if token in options.stop_token_ids]
            additions["stop_reason"] = stop_tokens[0] if stop_tokens else chunk.stop_string or None
        if not options.stream:
            top = options.prompt_logprobs
            additions["prompt_logprobs"] = None if top is None else LogprobWriter(top).by_id(self._prompt_logprobs)
        if options.return_token_ids:
            additions["token_ids"] = self._token_ids
            self._token_ids = []
        if self.prompt_token_ids is not None:
            additions["prompt_token_ids"] = self.prompt_token_ids
            self.prompt_token_ids = None
        return additions

    def _write(self, text: str, finish_reason: FinishReason | None) -> Json | None:
        raise NotImplementedError

    def _write_logprobs(self, logprobs: list[Logprob]) -> Json:
        raise NotImplementedError


class TextChoice(Choice):
    """A choice of `/v1/completions`."""

    def __init__(self, index: int, with_logprobs: bool, body: CompletionBody) -> None:
        super().__init__(index, with_logprobs, body)
        self._body = body
        self._offset_chars = 0

    def echo(self, prompt: str) -> None:
        self._texts.append(prompt)

    def add(self, chunk: Chunk) -> None:
        if self._body.only_echo:  # The engine has generated a token all the same.
            chunk = replace(
                chunk,
                token_ids=(),
                text="",
                stop_string="",
                logprobs=(),
                completion_tokens=0,
                finish_reason=FinishReason.LENGTH,
            )
        if self._body.echo and self._with_logprobs:
            self._logprobs += chunk.prompt_logprobs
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
            "tokens": list(map(self._logprob_writer.name, logprobs)),
            "token_logprobs": list(map(finite_value, logprobs)),
            "top_logprobs": list(map(self._logprob_writer.alternatives, logprobs)),
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    """A choice of `/v1/chat/completions`. The thought and the tool calls are moved out of the content."""

    def __init__(self, index: int, with_logprobs: bool, body: ChatBody) -> None:
        super().__init__(index, with_logprobs, body)
        self._body = body
        self._parser: ReplyParser | None = None
        self._role_sent = False

    def add(self, chunk: Chunk) -> None:
        self._parser = self._parser or ReplyParser(self._body, chunk)
        super().add(chunk)

    def _write(self, text: str, finish_reason: FinishReason | None) -> Json | None:
        assert self._parser and self.last_chunk
        reasoning, content, calls = self._parser.feed(text, self.last_chunk)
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
        ended_with_calls = self._parser.ends_with_calls(self.last_chunk)
        message_key = "delta" if self._body.stream else "message"
        return {"finish_reason": "tool_calls" if ended_with_calls else finish_reason, message_key: message}

    def _write_logprobs(self, logprobs: list[Logprob]) -> Json:
        return {"content": list(map(self._logprob_writer.chat_entry, logprobs))}

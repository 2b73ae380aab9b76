"""Answers the HTTP routes of the bundled engine's API from a `Generator`."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from specfleet_api.generation import ModelInfo, Prompt
from specfleet_gateway.anthropic.body import CountTokensBody, MessagesBody
from specfleet_gateway.anthropic.writer import MessagesWriter
from specfleet_gateway.generator import Generator, find_model
from specfleet_gateway.openai.body import Body
from specfleet_gateway.openai.body_limits import ArrivedBody
from specfleet_gateway.openai.delivery import LargeJsonResponse
from specfleet_gateway.openai.encoding import dump_in_pieces, run_encoder
from specfleet_gateway.openai.errors import MESSAGES_PATH
from specfleet_gateway.openai.requests import ChatBody, CompletionBody, DetokenizeBody, GenerationBody, TokenizeBody
from specfleet_gateway.openai.responses import CompletionResponse
from specfleet_gateway.responses.body import ResponsesBody
from specfleet_gateway.responses.writer import ResponsesWriter
from specfleet_gateway.translation.body import TranslatedBody
from specfleet_gateway.translation.reply import TranslatedResponse, Writer
from specfleet_gateway.util.reply_buffers import ReplyBuffers

BodyT = TypeVar("BodyT", bound=Body)
TranslatedT = TypeVar("TranslatedT", bound=TranslatedBody)

_COUNT_TOKENS_PATH = f"{MESSAGES_PATH}/count_tokens"
POST_PATHS = (
    "/v1/completions",
    "/v1/chat/completions",
    "/invocations",
    "/v1/responses",
    MESSAGES_PATH,
    _COUNT_TOKENS_PATH,
    "/tokenize",
    "/detokenize",
)
TOKENIZER_INFO_PATH = "/tokenizer_info"


class Api:
    """Makes the answers. None of them waits for the generator until it is called, which is after the parser's turn."""

    def __init__(self, generator: Generator, aliases: Sequence[str], max_logprobs: int, buffers: ReplyBuffers) -> None:
        self._generator = generator
        self._aliases = aliases
        self._max_logprobs = max_logprobs
        self._buffers = buffers

    async def prepare(
        self, path: str, arrived: ArrivedBody, document: dict[str, Any], headers: Mapping[str, str]
    ) -> ASGIApp:
        """Validates a request to one of `POST_PATHS`, whose body is `document`, and returns its answer."""
        match path:
            case "/v1/completions":
                return await self._complete(CompletionBody, arrived, document, headers)
            case "/v1/chat/completions":
                return await self._complete(ChatBody, arrived, document, headers)
            case "/invocations":  # SageMaker has one route, so the body says whether it is a chat.
                schema = ChatBody if "messages" in document else CompletionBody
                return await self._complete(schema, arrived, document, headers)
            case "/v1/responses":
                return await self._translate(ResponsesBody, ResponsesWriter, arrived, document, headers=headers)
            case "/v1/messages":
                return await self._translate(MessagesBody, MessagesWriter, arrived, document, headers=headers)
            case "/tokenize":
                _, text = await self._validate(TokenizeBody, arrived, document)
                return _deferred(partial(self._tokenize, await arrived.run(text.to_prompt), text.return_token_strs))
            case "/detokenize":
                _, ids = await self._validate(DetokenizeBody, arrived, document)
                return _deferred(partial(self._detokenize, ids.tokens))
            case _:
                assert path == _COUNT_TOKENS_PATH
                _, chat = await self._validate(CountTokensBody, arrived, document)
                with chat.own_errors():
                    prompt = await arrived.run(lambda: chat.to_chat_body().to_prompt())
                return _deferred(partial(self._count_tokens, prompt))

    def tokenizer_info(self) -> ASGIApp:
        async def describe() -> Response:
            return LargeJsonResponse((await self._generator.describe_tokenizer()).encode(), self._buffers)

        return _deferred(describe)

    async def _validate(
        self, schema: type[BodyT], arrived: ArrivedBody, document: dict[str, Any]
    ) -> tuple[ModelInfo, BodyT]:
        body = await arrived.run(lambda: schema.from_object(document))
        return find_model(self._generator, body.model, self._aliases), body

    async def _complete(
        self, schema: type[GenerationBody], arrived: ArrivedBody, document: dict[str, Any], headers: Mapping[str, str]
    ) -> Response:
        model, body = await self._validate(schema, arrived, document)
        return await arrived.run(
            lambda: CompletionResponse(
                self._generator, model, body, headers=headers, max_logprobs=self._max_logprobs, buffers=self._buffers
            )
        )

    async def _translate(
        self,
        schema: type[TranslatedT],
        writer: Callable[[TranslatedT], Writer],
        arrived: ArrivedBody,
        document: dict[str, Any],
        *,
        headers: Mapping[str, str],
    ) -> Response:
        model, body = await self._validate(schema, arrived, document)
        return await arrived.run(
            lambda: TranslatedResponse(
                self._generator, model, body, writer(body), headers=headers, buffers=self._buffers
            )
        )

    async def _count_tokens(self, prompt: Prompt) -> Response:
        with CountTokensBody.own_errors():
            return JSONResponse({"input_tokens": len(await self._generator.tokenize(prompt))})

    async def _tokenize(self, prompt: Prompt, with_names: bool) -> Response:
        tokens = await self._generator.tokenize(prompt)
        names = await self._generator.token_names(tokens) if with_names else None
        model = self._generator.model()  # Asked again, since a gateway learns the length from its first replica.
        document = {"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens, "token_strs": names}
        return LargeJsonResponse(await run_encoder(lambda: dump_in_pieces(document), len(tokens)), self._buffers)

    async def _detokenize(self, token_ids: Sequence[int]) -> Response:
        text = await self._generator.detokenize(token_ids)
        return LargeJsonResponse(dump_in_pieces({"prompt": text}), self._buffers)


def _deferred(make: Callable[[], Awaitable[Response]]) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        response = await make()
        await response(scope, receive, send)

    return answer

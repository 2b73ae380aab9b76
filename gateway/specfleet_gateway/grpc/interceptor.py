"""Refuses a gRPC request that is not the protobuf message it should be.

Left to itself, gRPC answers UNKNOWN and logs a traceback, before any key is checked. It also keeps the error of any
refusal in a cycle, and with it the whole request.
"""

import inspect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from specfleet_gateway.util.gc_tuning import release_frames


@asynccontextmanager
async def _refusing(context: Any) -> AsyncIterator[None]:
    """Only the handler's task may abort. An abort that meets the call's first write is lost, and the call hangs."""
    try:
        yield
    except DecodeError as error:
        release_frames(error)
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error), (("param", "body"),))


class Decoding(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation: Any, handler_call_details: grpc.HandlerCallDetails) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None:
            return handler
        kind = "_".join(
            "stream" if each else "unary" for each in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = getattr(handler, kind)

        async def stream(context: Any) -> AsyncIterator[Any]:
            """gRPC's own iterator is a cycle, which keeps its last message unless it is read to the end."""
            while (data := await context.read()) is not grpc.aio.EOF:
                yield handler.request_deserializer(data)

        def read(given: Any, context: Any) -> Any:
            return stream(context) if handler.request_streaming else handler.request_deserializer(given)

        async def returning(given: Any, context: Any) -> Any:
            try:
                async with _refusing(context):
                    return await behaviour(read(given, context), context)
            except grpc.aio.AbortError as error:
                del given
                release_frames(error)
                raise

        async def yielding(given: Any, context: Any) -> AsyncIterator[Any]:
            try:
                async with _refusing(context):
                    async for reply in behaviour(read(given, context), context):
                        yield reply
            except grpc.aio.AbortError as error:
                del given
                release_frames(error)
                raise

        make = getattr(grpc, f"{kind}_rpc_method_handler")
        return make(yielding if inspect.isasyncgenfunction(behaviour) else returning, None, handler.response_serializer)

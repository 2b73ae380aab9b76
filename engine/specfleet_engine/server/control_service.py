"""The gRPC `Control` service: live settings, behind a bearer token."""

import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc

from specfleet_api.generation import Unavailable
from specfleet_api.policy import Mode, Policy
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import ControlServicer
from specfleet_api.settings import CONTROL_TOKEN_ENV, DraftChoice, DraftQuantization, StartupError, checked_addresses
from specfleet_engine.server.async_engine import EngineGenerator
from specfleet_engine.server.draft_control import DraftControl

_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


def control_token(user: str = "--control-port") -> str:
    # A Secret made from a file usually ends in a newline, which no header can carry.
    token = os.environ.get(CONTROL_TOKEN_ENV, "").strip()
    if not token:
        raise StartupError(f"{user} needs a token; set {CONTROL_TOKEN_ENV} to a secret")
    if not (token.isascii() and token.isprintable()):
        raise StartupError(f"{CONTROL_TOKEN_ENV} must be printable ASCII, since it travels in a header")
    return token


def rank_key() -> bytes:
    if not (token := os.environ.get(CONTROL_TOKEN_ENV, "").strip()):
        raise StartupError(f"--nodes needs a token; set {CONTROL_TOKEN_ENV} to the same secret on every node")
    return os.fsencode(token)


class ControlService(ControlServicer):
    def __init__(self, generator: EngineGenerator, token: str, drafts: DraftControl | None = None) -> None:
        self._generator, self._token, self._drafts = generator, token, drafts

    async def GetPolicy(self, request: pb.GetPolicyRequest, context: _Context) -> pb.Policy:
        async with self._call(context):
            return _to_message(self._generator.policy())

    async def SetPolicy(self, request: pb.Policy, context: _Context) -> pb.Policy:
        async with self._call(context):
            return _to_message(await self._generator.set_policy(_to_policy(request)))

    async def SetDraft(self, request: pb.DraftChoice, context: _Context) -> pb.Empty:
        async with self._call(context):
            self._loaded_drafts().swap(_to_choice(request))
            return pb.Empty()

    async def SetDraftPool(self, request: pb.DraftPool, context: _Context) -> pb.Empty:
        async with self._call(context):
            self._loaded_drafts().use_pool(checked_addresses(request.workers, "workers"))
            return pb.Empty()

    @asynccontextmanager
    async def _call(self, context: _Context) -> AsyncIterator[None]:
        """Checks the token, and gives each refusal its status."""
        await authorize(context, self._token)
        try:
            yield
        except (ValueError, StartupError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except Unavailable as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    def _loaded_drafts(self) -> DraftControl:
        self._generator.policy()  # raises while the model loads
        if self._drafts is None:
            raise ValueError("this server cannot change its draft")
        return self._drafts


async def authorize(context: _Context, token: str) -> None:
    given = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), "")
    if not (isinstance(given, str) and hmac.compare_digest(given.encode(errors="replace"), f"Bearer {token}".encode())):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "send the control token as `authorization: Bearer TOKEN`")


def _to_choice(message: pb.DraftChoice) -> DraftChoice:
    if not message.model:
        raise ValueError("model must name the draft")
    return DraftChoice(
        message.model, message.revision or None, DraftQuantization(message.quantization.lower() or "auto")
    )


def _to_policy(message: pb.Policy) -> Policy:
    try:
        mode = Mode(message.mode.lower())
    except ValueError:
        raise ValueError(f"mode must be one of {', '.join(Mode)}, not {message.mode!r:.80}") from None
    return Policy(mode, message.k, message.probe, message.lookup or not message.HasField("lookup"))


def _to_message(policy: Policy) -> pb.Policy:
    return pb.Policy(mode=policy.mode.value, k=policy.k, probe=policy.probe, lookup=policy.lookup)

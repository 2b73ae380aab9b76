"""The gRPC `Control` service, through which the operator changes a running engine, and the token that guards it."""

import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from specfleet_api.control_messages import read_adapters, read_draft, read_policy, write_policy
from specfleet_api.generation import Unavailable
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import ControlServicer
from specfleet_api.settings import CONTROL_TOKEN_ENV, StartupError, checked_addresses
from specfleet_engine.server.adapter_control import AdapterControl
from specfleet_engine.server.async_engine import EngineGenerator
from specfleet_engine.server.draft_control import DraftControl
from specfleet_gateway.grpc.service import Context


def control_token(needed_by: str) -> str:
    """Reads the token from the environment. `needed_by` names the flag or command in the error if there is none."""
    # A Secret made from a file usually ends in a newline, which no header can carry.
    token = os.environ.get(CONTROL_TOKEN_ENV, "").strip()
    if not token:
        raise StartupError(f"{needed_by} needs a token; set {CONTROL_TOKEN_ENV} to a secret")
    if not (token.isascii() and token.isprintable()):
        raise StartupError(f"{CONTROL_TOKEN_ENV} must be printable ASCII, since it travels in a header")
    return token


def rank_key() -> bytes:
    """Returns the control token as the key with which the nodes of one replica authenticate each other."""
    token = os.environ.get(CONTROL_TOKEN_ENV, "").strip()
    if not token:
        raise StartupError(f"--nodes needs a token; set {CONTROL_TOKEN_ENV} to the same secret on every node")
    return os.fsencode(token)


class ControlService(ControlServicer):
    """Reads and sets the speculation policy, swaps the draft model or the draft pool, and sets the adapters."""

    def __init__(
        self,
        generator: EngineGenerator,
        token: str,
        draft_control: DraftControl | None = None,
        adapter_control: AdapterControl | None = None,
    ) -> None:
        self._adapter_control = adapter_control
        self._generator = generator
        self._token = token
        self._draft_control = draft_control

    async def GetPolicy(self, request: pb.GetPolicyRequest, context: Context) -> pb.Policy:
        async with self._handling(context):
            return write_policy(self._generator.policy())

    async def SetPolicy(self, request: pb.Policy, context: Context) -> pb.Policy:
        async with self._handling(context):
            return write_policy(await self._generator.set_policy(read_policy(request)))

    async def SetDraft(self, request: pb.DraftChoice, context: Context) -> pb.Empty:
        async with self._handling(context):
            self._require_draft_control().swap(read_draft(request))
            return pb.Empty()

    async def SetDraftPool(self, request: pb.DraftPool, context: Context) -> pb.Empty:
        async with self._handling(context):
            self._require_draft_control().use_pool(checked_addresses(request.workers, "workers"))
            return pb.Empty()

    async def SetAdapters(self, request: pb.Adapters, context: Context) -> pb.Empty:
        """Unlike the other calls, it is taken while the model loads, so that a replica starts with the latest list."""
        async with self._handling(context):
            if self._adapter_control is None:
                raise ValueError("this server cannot change its adapters")
            self._adapter_control.set(read_adapters(request))
            return pb.Empty()

    @asynccontextmanager
    async def _handling(self, context: Context) -> AsyncIterator[None]:
        """Checks the token, and turns a refusal into its gRPC status."""
        await authorize(context, self._token)
        try:
            yield
        except (ValueError, StartupError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except Unavailable as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    def _require_draft_control(self) -> DraftControl:
        self._generator.running_engine()  # Raises while the model loads.
        if self._draft_control is None:
            raise ValueError("this server cannot change its draft")
        return self._draft_control


async def authorize(context: Context, token: str) -> None:
    """Aborts the call unless it carries the control token."""
    given = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), "")
    expected = f"Bearer {token}".encode()
    if not (isinstance(given, str) and hmac.compare_digest(given.encode(errors="replace"), expected)):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "send the control token as `authorization: Bearer TOKEN`")

"""The operator's calls to running pods. They are apart from the runtimes, which the policy imports."""

from collections.abc import Iterable, Sequence
from http import HTTPStatus

import aiohttp
import grpc
from yarl import URL

from specfleet_api.adapters import AdapterChoice
from specfleet_api.control_messages import write_adapters, write_draft, write_policy
from specfleet_api.policy import Policy
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import ControlStub
from specfleet_api.settings import CONTROL_PORT, GRPC_PORT, HTTP_PORT, DraftChoice, address


def draft_worker_addresses(ips: Iterable[str]) -> tuple[str, ...]:
    """The addresses of these draft workers, in the form and order in which an engine reports its pool."""
    return tuple(sorted(address(ip, GRPC_PORT) for ip in ips))


class ControlClient:
    """Calls a pod with its control token. Each call returns None, or a few words on what went wrong."""

    def __init__(self, timeout_s: float, port: int = CONTROL_PORT, http_port: int = HTTP_PORT) -> None:
        self._timeout_s = timeout_s
        self._port = port
        self._http_port = http_port

    async def set_policy(self, ip: str, token: str, policy: Policy) -> str | None:
        return await self._call(ip, token, "SetPolicy", write_policy(policy))

    async def set_draft(self, ip: str, token: str, draft: DraftChoice) -> str | None:
        return await self._call(ip, token, "SetDraft", write_draft(draft))

    async def set_draft_pool(self, ip: str, token: str, workers: Sequence[str]) -> str | None:
        return await self._call(ip, token, "SetDraftPool", pb.DraftPool(workers=workers))

    async def set_adapters(self, ip: str, token: str, adapters: Sequence[AdapterChoice]) -> str | None:
        return await self._call(ip, token, "SetAdapters", write_adapters(adapters))

    async def put(self, ip: str, token: str, path: str, body: str) -> str | None:
        url = URL.build(scheme="http", host=ip, port=self._http_port, path=path)
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        timeout = aiohttp.ClientTimeout(total=self._timeout_s)
        try:
            # A pod must not be able to point the operator elsewhere.
            async with aiohttp.request(
                "PUT", url, data=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                return None if response.status == HTTPStatus.NO_CONTENT else f"status {response.status}"
        except TimeoutError:
            return f"no answer in {self._timeout_s:g} s"
        except aiohttp.ClientError as error:
            return type(error).__name__

    async def _call(self, ip: str, token: str, method: str, message: object) -> str | None:
        # The token must go to the pod, whatever proxy the environment names.
        async with grpc.aio.insecure_channel(address(ip, self._port), [("grpc.enable_http_proxy", 0)]) as channel:
            call = getattr(ControlStub(channel), method)
            try:
                await call(message, metadata=(("authorization", f"Bearer {token}"),), timeout=self._timeout_s)
            except grpc.aio.AioRpcError as error:
                return error.code().name
        return None

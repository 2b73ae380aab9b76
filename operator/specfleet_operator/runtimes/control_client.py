"""Brings running engines to the decided policy, over gRPC `Control`."""

import asyncio

import grpc

from specfleet_api.policy import Policy
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import ControlStub
from specfleet_api.settings import CONTROL_PORT, GRPC_PORT, address
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.state import Decision


class Engines:
    def __init__(self, timeout_s: float, port: int = CONTROL_PORT) -> None:
        self._timeout_s = timeout_s
        self._port = port

    async def converge(self, seen: Observation, decision: Decision) -> tuple[str, ...]:
        """Sends each ready pod what it should have and does not report. Returns what went wrong."""
        wanted = [(pod, decision.policy_for(pod.name)) for pod in seen.ready if pod.ip]
        calls = [self._send(pod, policy, seen.token) for pod, policy in wanted if pod.reading.policy != policy]
        workers = tuple(sorted(address(pod.ip, GRPC_PORT) for pod in seen.draft_workers if pod.ready and pod.ip))
        for pod, _ in wanted:
            if draft := decision.swaps.get(pod.name):
                choice = pb.DraftChoice(
                    model=draft.model, revision=draft.revision or "", quantization=draft.quantization
                )
                calls.append(self._call(pod, "SetDraft", choice, seen.token, "draft"))
            if pod.current and pod.reading.load and (pod.reading.pool or ()) != workers and not pod.reading.draft:
                calls.append(self._call(pod, "SetDraftPool", pb.DraftPool(workers=workers), seen.token, "draft pool"))
        return tuple(filter(None, await asyncio.gather(*calls)))

    async def _send(self, pod: Pod, policy: Policy, token: str) -> str | None:
        message = pb.Policy(mode=policy.mode.value, k=policy.k, probe=policy.probe, lookup=policy.lookup)
        return await self._call(pod, "SetPolicy", message, token, "policy")

    async def _call(self, pod: Pod, method: str, message: object, token: str, what: str) -> str | None:
        # The token must go to the pod, whatever proxy the environment names.
        async with grpc.aio.insecure_channel(
            address(str(pod.ip), self._port), [("grpc.enable_http_proxy", 0)]
        ) as channel:
            try:
                await getattr(ControlStub(channel), method)(
                    message, metadata=(("authorization", f"Bearer {token}"),), timeout=self._timeout_s
                )
            except grpc.aio.AioRpcError as error:
                return f"pod {pod.name} did not take the {what}: {error.code().name}"
        return None

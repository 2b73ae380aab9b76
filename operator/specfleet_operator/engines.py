"""Brings running engines to the decided policy, over gRPC `Control`."""

import asyncio

import grpc

from specfleet_api.policy import Policy
from specfleet_api.proto import specfleet_pb2, specfleet_pb2_grpc
from specfleet_api.settings import CONTROL_PORT
from specfleet_operator.observation import Observation, Pod
from specfleet_operator.policy.state import Decision


class Engines:
    def __init__(self, timeout_s: float, port: int = CONTROL_PORT) -> None:
        self._timeout_s = timeout_s
        self._port = port

    async def converge(self, seen: Observation, decision: Decision) -> tuple[str, ...]:
        """Sends the policy to each ready pod that does not report it. Returns what went wrong."""
        wanted = [(pod, decision.policy_for(pod.name)) for pod in seen.ready if pod.ip]
        calls = [self._send(pod, policy, seen.token) for pod, policy in wanted if pod.reading.policy != policy]
        return tuple(filter(None, await asyncio.gather(*calls)))

    async def _send(self, pod: Pod, policy: Policy, token: str) -> str | None:
        host = f"[{pod.ip}]" if ":" in str(pod.ip) else pod.ip
        message = specfleet_pb2.Policy(mode=policy.mode.value, k=policy.k, probe=policy.probe, lookup=policy.lookup)
        # The token must go to the pod, whatever proxy the environment names.
        async with grpc.aio.insecure_channel(f"{host}:{self._port}", [("grpc.enable_http_proxy", 0)]) as channel:
            try:
                await specfleet_pb2_grpc.ControlStub(channel).SetPolicy(
                    message, metadata=(("authorization", f"Bearer {token}"),), timeout=self._timeout_s
                )
            except grpc.aio.AioRpcError as error:
                return f"pod {pod.name} did not take the policy: {error.code().name}"
        return None

"""An engine with no model behind the real front end. It sends `max_tokens` chunks, `seed` milliseconds apart."""

import asyncio
import resource
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from prometheus_client import CollectorRegistry

from specfleet_api.generation import Chunk, FinishReason, ModelInfo, Request
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import add_ReplicaServicer_to_server
from specfleet_gateway.server.listeners import FrontEnd
from specfleet_gateway.util.auth import ApiKey

GATEWAY_TOKEN = "the-gateway-token"


class StandIn:
    """A `Generator` and a `Replica` service that are always ready."""

    def model(self) -> ModelInfo:
        return ModelInfo("stand-in", 1 << 20, "f" * 16)

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        async def chunks() -> AsyncIterator[Chunk]:
            count = request.sampling.max_tokens or 1
            for number in range(1, count + 1):
                if request.sampling.seed or number > 1:  # An engine admits a short prompt with its first token.
                    await asyncio.sleep((request.sampling.seed or 0) / 1000)
                reason = FinishReason.LENGTH if number == count else None
                yield Chunk(
                    request.id,
                    (1,),
                    f"{time.perf_counter():.6f} ",
                    prompt_tokens=1,
                    completion_tokens=number,
                    finish_reason=reason,
                )

        yield chunks()

    async def Watch(self, request: pb.Empty, context: Any) -> AsyncIterator[pb.Report]:
        while True:
            yield pb.Report(
                serving=True, model="stand-in", fingerprint="f" * 16, capacity_tokens=1 << 20, knows_tenants=True
            )
            await asyncio.sleep(0.25)


async def main() -> None:
    engine: Any = StandIn()
    front = FrontEnd(
        engine,
        CollectorRegistry(),
        aliases=(),
        host="127.0.0.1",
        port=0,
        grpc_port=0,
        gateway_token=ApiKey(GATEWAY_TOKEN),
    )
    add_ReplicaServicer_to_server(engine, front.rpc_server)
    await front.start()
    print(f"listening on {front.url} grpc={front.grpc_address}", flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main())

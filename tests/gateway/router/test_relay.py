"""A gateway's call to an engine, against a real gRPC server."""

import asyncio
import ctypes
import gc
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise

import grpc
import pytest

from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto import specfleet_pb2_grpc as stubs
from specfleet_gateway.router.relay import Relay
from specfleet_gateway.server.listeners import grpc_server


class Counting(stubs.GenerationServicer):
    """Sends a reply for each token that a request brings."""

    async def Relay(self, requests, context):
        async for each in requests:
            for token in each.request.generated:
                await context.write(pb.GenerateReply(token_ids=[token]))
            if each.request_id == "fail":
                await context.abort(grpc.StatusCode.INTERNAL, "it failed")


async def serve():
    server, address = grpc_server("127.0.0.1", 0, "--grpc-port")
    stubs.add_GenerationServicer_to_server(Counting(), server)
    await server.start()
    print(address, flush=True)
    await server.wait_for_termination()


@pytest.fixture(scope="module")
def address():
    """In a process of its own, so that its memory does not count."""
    with subprocess.Popen([sys.executable, "-P", __file__], stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()
        server.kill()


@pytest.fixture
async def stub(address):
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield stubs.GenerationStub(channel)


async def send_request(call, tokens):
    relay = Relay(call)
    await relay.write(pb.Relayed(request=pb.GenerateRequest(generated=tokens)))
    return relay


async def test_replies_come_in_order_and_then_the_status(stub):
    relay = await send_request(stub.Relay(), range(20))
    assert [(await relay.read()).token_ids[0] for _ in range(20)] == list(range(20))
    await relay.write(pb.Relayed(request_id="fail"))
    with pytest.raises(grpc.aio.AioRpcError, match="it failed"):
        await relay.read()


async def test_a_write_that_fails_on_a_live_call_raises(stub, monkeypatch):
    async def fail(message):
        raise MemoryError

    call = stub.Relay()
    relay = Relay(call)
    monkeypatch.setattr(call, "write", fail)
    with pytest.raises(MemoryError):
        await relay.write(pb.Relayed())
    relay.cancel()


@pytest.mark.parametrize("turns", range(6))
async def test_a_write_ends_if_the_call_is_cancelled_before_it_has_begun(stub, turns):
    before = asyncio.all_tasks()
    relay = Relay(stub.Relay())
    writing = asyncio.create_task(relay.write(pb.Relayed()))
    for _ in range(turns):
        await asyncio.sleep(0)
    relay.cancel()
    _, pending = await asyncio.wait(asyncio.all_tasks() - before | {writing}, timeout=30)
    assert not pending
    with pytest.raises(asyncio.CancelledError):
        await relay.read()


async def test_it_reads_little_ahead_and_its_task_ends_with_the_call(stub):
    before = asyncio.all_tasks()
    relay = await send_request(stub.Relay(), range(100))
    assert (await relay.read()).token_ids == [0]
    await asyncio.sleep(0.5)
    relay.cancel()
    await asyncio.wait_for(asyncio.wait(asyncio.all_tasks() - before), 60)
    seen = []
    with pytest.raises(asyncio.CancelledError):
        while True:
            seen += (await relay.read()).token_ids
    assert seen == [1, 2][: len(seen)]


class Heap(ctypes.Structure):
    """glibc's mallinfo2, whose eighth field is the bytes in use."""

    _fields_ = (("sizes", ctypes.c_size_t * 10),)


def used_bytes():
    gc.collect()
    measure = ctypes.CDLL(None).mallinfo2
    measure.restype = Heap
    return measure().sizes[7]


@pytest.mark.full
async def test_a_client_that_leaves_costs_no_memory(stub):
    """Cancelling the call's own read loses 96 bytes or more each time."""

    async def leave():
        relay = await send_request(stub.Relay(), [1])
        await relay.read()
        with suppress(TimeoutError):
            await asyncio.wait_for(relay.read(), 0.001)
        relay.cancel()

    sizes = []
    for _ in range(5):
        for _ in range(200):
            await asyncio.gather(*(leave() for _ in range(5)))
        await asyncio.sleep(0.1)
        sizes.append(used_bytes())
    assert min(later - earlier for earlier, later in pairwise(sizes)) < 40 * 1000


if __name__ == "__main__":
    asyncio.run(serve())

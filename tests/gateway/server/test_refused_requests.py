"""A refused request is freed at once. The cycle collector counts objects, so large prompts would pile up before it."""

import asyncio
import gc
import weakref
from contextlib import asynccontextmanager

import pytest
from prometheus_client import CollectorRegistry
from starlette.requests import Request as HttpRequest

from specfleet_api.generation import ModelInfo, Overloaded, Request
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto import specfleet_pb2_grpc as stubs
from specfleet_api.settings import GatewaySettings
from specfleet_gateway.grpc.service import GenerationService
from specfleet_gateway.openai.requests import CompletionBody
from specfleet_gateway.openai.responses import CompletionResponse
from specfleet_gateway.router.admission import Admission
from specfleet_gateway.router.fleet import Endpoint, Fleet
from specfleet_gateway.router.grpc_replica import GrpcReplica
from specfleet_gateway.router.load_balancer import PrefixAwareBalancer
from specfleet_gateway.router.routed_request import RoutedRequest
from specfleet_gateway.router.router import Router
from specfleet_gateway.server.app import create_app
from specfleet_gateway.server.listeners import grpc_server
from specfleet_gateway.telemetry.request_log import Telemetry
from specfleet_gateway.util import gc_tuning


@pytest.fixture(autouse=True)
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class Full(stubs.ReplicaServicer):
    """An engine whose queue is always full."""

    def model(self):
        return ModelInfo("model", 2048, "print")

    @asynccontextmanager
    async def generate(self, request):
        raise Overloaded("the queue is full")
        yield

    async def Watch(self, request, context):
        while True:  # The gateway gives up on an engine that falls silent.
            yield pb.Report(serving=True, model="model")
            await asyncio.sleep(1)


async def test_a_gateway_lets_go_of_what_a_full_replica_refuses():
    server, address = grpc_server("127.0.0.1", 0, "--grpc-port")
    stubs.add_GenerationServicer_to_server(GenerationService(Full()), server)
    stubs.add_ReplicaServicer_to_server(Full(), server)
    await server.start()
    fleet = Fleet("model", GatewaySettings(), PrefixAwareBalancer(), GrpcReplica)
    router = Router(fleet, Admission(fleet, GatewaySettings(), CollectorRegistry(), Telemetry("gateway")))
    fleet.update({"full": Endpoint(address, ready=True)})
    try:
        await fleet.synced.wait()
        for _ in range(20):
            try:
                async with router.generate(Request("id", "Once")):
                    pytest.fail("a full replica admitted the request")
            except Overloaded as error:
                assert str(error) == "the queue is full"
        assert not [each for each in gc.get_objects() if type(each) is RoutedRequest]
    finally:
        fleet.update({})
        await server.stop(0)


async def test_the_front_end_lets_go_of_a_refused_body():
    """It calls the handler itself, since some versions of Starlette would drop the traceback afterwards."""
    handle = create_app(Full(), CollectorRegistry()).exception_handlers[Overloaded]
    body = CompletionBody(prompt="Once")
    scope = {"type": "http"}
    held = weakref.ref(body)
    try:
        await CompletionResponse(Full(), Full().model(), body)(scope, asyncio.Event().wait, None)
    except Overloaded as error:
        assert (await handle(HttpRequest(scope), error)).status_code == 429
    del body
    assert held() is None


async def test_a_periodic_collection_frees_a_cycle_that_the_collector_does_not_reach():
    cycle = Full()
    freed = asyncio.Event()
    cycle.itself = cycle
    weakref.finalize(cycle, freed.set)
    del cycle
    assert not freed.is_set()
    collector = asyncio.create_task(gc_tuning.collect_periodically(min_interval_s=0))
    await asyncio.wait_for(freed.wait(), 60)
    collector.cancel()

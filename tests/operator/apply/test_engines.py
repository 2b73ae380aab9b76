"""The operator's `Control` calls, against a real server on loopback."""

from dataclasses import replace

import grpc
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from specfleet_api import metrics
from specfleet_api.policy import Policy
from specfleet_api.proto import specfleet_pb2_grpc
from specfleet_api.resource import RuntimeName
from specfleet_api.settings import address, checked_addresses
from specfleet_operator.apply.engines import configure_engines
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.revision_state import CanaryPlan
from specfleet_operator.runtimes.control import ControlClient, draft_worker_addresses
from specfleet_operator.runtimes.reading import Reading, ReplicaLoad
from specfleet_operator.runtimes.registry import RUNTIMES
from tests.support.operator import Fleet, pod


@pytest.mark.parametrize("ip", ["127.0.0.1", "::1"])
async def test_control_goes_with_the_token_and_only_where_the_policy_differs(ip):
    calls = []

    class Control(specfleet_pb2_grpc.ControlServicer):
        GetPolicy = None

        async def SetPolicy(self, request, context):
            calls.append((request.mode, request.k, dict(context.invocation_metadata())["authorization"]))
            return request

    server = grpc.aio.server()
    specfleet_pb2_grpc.add_ControlServicer_to_server(Control(), server)
    control = ControlClient(timeout_s=30, port=server.add_insecure_port(address(ip, 0)))
    await server.start()
    pods = (
        pod("right", ip=ip, reading=Reading(policy=Policy(k=4))),
        pod("wrong", ip=ip, reading=Reading(policy=Policy(k=2))),
        pod("loading", ip=ip, ready=False),
        pod("gone", ip="127.0.0.2"),
    )
    problems = await configure_engines(control, Observation(pods, token="secret"), Fleet().decision)
    await server.stop(None)
    assert calls == [("adaptive", 4, "Bearer secret")]
    assert problems == ("pod gone did not take the policy: UNAVAILABLE",)


@pytest.mark.parametrize(("status", "problem"), [(204, None), (401, "status 401"), (307, "status 307")])
async def test_a_vllm_pod_gets_the_policy_over_http_whatever_the_spec_has_become(status, problem):
    calls = []

    async def handle(request):
        calls.append((request.method, request.path, request.headers["Authorization"], await request.text()))
        return web.Response(status=status, headers={"Location": "/elsewhere"})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    vllm = {"ip": "127.0.0.1", "runtime": RuntimeName.VLLM}
    pods = (
        pod("wrong", reading=Reading(ReplicaLoad(0, 0, 0), policy=Policy(k=2)), **vllm),
        pod("plain", unloaded=True, **vllm),
        pod("fixed", reading=Reading(fixed_because="vLLM has changed"), **vllm),
    )
    observed = Observation(pods, token="secret", draft_workers=(pod("worker", ip="127.0.0.1"),))
    async with TestServer(app) as server:
        problems = await configure_engines(ControlClient(30, http_port=server.port), observed, Fleet().decision)
    assert calls == [("PUT", "/specfleet/policy", "Bearer secret", Policy(k=4).to_json())]
    assert problems == ((f"pod wrong did not take the policy: {problem}",) if problem else ())


@pytest.mark.parametrize(
    ("runtime", "reported", "slo", "sent"),
    [
        (RuntimeName.SPECFLEET, "0.0", {"timePerOutputToken": "20ms"}, [0.02]),
        (RuntimeName.SPECFLEET, "0.02", {"timePerOutputToken": "20ms"}, []),
        (RuntimeName.SPECFLEET, "0.02", {"timePerOutputToken": "1.5s"}, [1.5]),
        (RuntimeName.SPECFLEET, "0.02", None, [0]),
        (RuntimeName.SPECFLEET, "0.0", {"timeToFirstToken": "1s"}, []),
        (RuntimeName.SPECFLEET, None, {"timePerOutputToken": "20ms"}, []),
        (RuntimeName.VLLM, None, {"timePerOutputToken": "20ms"}, []),
    ],
)
async def test_the_objective_goes_only_to_a_pod_that_reports_another(runtime, reported, slo, sent):
    calls = []

    class Control(specfleet_pb2_grpc.ControlServicer):
        GetPolicy = None

        async def SetPolicy(self, request, context):
            calls.append(request.time_per_output_token_s)
            return request

    server = grpc.aio.server()
    specfleet_pb2_grpc.add_ControlServicer_to_server(Control(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    label = f',time_per_output_token_s="{reported}"' if reported else ""
    page = f'{metrics.POLICY}{{mode="adaptive",k="4",probe="false",lookup="true"{label}}} 1\n'
    pods = (pod("a", ip="127.0.0.1", runtime=runtime, reading=RUNTIMES[runtime].parse(page)),)
    control = ControlClient(timeout_s=30, port=port, http_port=port)
    problems = await configure_engines(control, Observation(pods, token="secret"), Fleet(slo=slo).decision)
    await server.stop(None)
    assert (calls, problems) == (sent, ())


async def test_a_withheld_pod_is_sent_only_a_limit_that_admits_it_and_a_canary_its_own():
    limits = []

    async def handle(request):
        limits.append(Policy.from_json(await request.text()).max_bits_per_byte)
        return web.Response(status=204)

    def withheld(score, **fields):
        reading = Reading(bits_per_byte=score, withheld=True)
        return pod(ip="127.0.0.1", runtime=RuntimeName.VLLM, ready=False, reading=reading, **fields)

    app = web.Application()
    app.router.add_put("/{path:.*}", handle)
    observed = Observation(
        (withheld(2), withheld(4)), canary_pods=(withheld(4), withheld(6), withheld(4, current=False))
    )
    canary = CanaryPlan(policy=Policy(max_bits_per_byte=5))
    decision = replace(Fleet().decision, policy=Policy(max_bits_per_byte=3), canary=canary)
    async with TestServer(app) as server:
        await configure_engines(ControlClient(30, http_port=server.port), observed, decision)
    assert sorted(limits) == [3, 5]


def test_draft_workers_of_either_family_are_named_as_an_engine_reports_them():
    """Any other form or order would be sent again in every pass."""
    addresses = draft_worker_addresses(["::1", "127.0.0.1"])
    assert addresses == checked_addresses(addresses, "workers") == ("127.0.0.1:9000", "[::1]:9000")

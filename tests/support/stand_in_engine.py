"""An engine pod with no model and no torch, for tests in which no token matters.

It passes the probes, takes the operator's policy, holds each chat request for `SECONDS_PER_TOKEN` a token, and
reports the open requests as its load. It never drafts, and does not stream.
"""

import asyncio
import os
import signal

import grpc
from aiohttp import web

from specfleet_api import metrics
from specfleet_api.policy import POLICY_ENV, Mode, Policy
from specfleet_api.proto.specfleet_pb2_grpc import ControlServicer, add_ControlServicer_to_server
from specfleet_api.settings import CONTROL_PORT, HOST_ENV, HTTP_PORT

SECONDS_PER_TOKEN = 0.01
ALWAYS_ZERO = (
    metrics.WAITING,
    metrics.KV_USAGE,
    metrics.TRIALS,
    metrics.HITS,
    metrics.DECODE_SECONDS,
    metrics.PLAIN_SECONDS,
)


class StandInEngine(ControlServicer):
    def __init__(self):
        self.policy = Policy.from_json(os.environ[POLICY_ENV])
        self.running = 0

    async def SetPolicy(self, request, context):
        self.policy = Policy(
            Mode(request.mode),
            request.k,
            probe=request.probe,
            lookup=request.lookup,
            time_per_output_token_s=request.time_per_output_token_s,
        )
        return request

    async def healthy(self, request):
        return web.Response()

    async def metrics_page(self, request):
        values = dict.fromkeys(ALWAYS_ZERO, 0) | {metrics.RUNNING: self.running, metrics.K: self.policy.k}
        lines = [f'{name}{{model_name="stand-in"}} {value}\n' for name, value in values.items()]
        policy = ",".join(f'{name}="{str(value).lower()}"' for name, value in vars(self.policy).items())
        return web.Response(text="".join(lines) + f'{metrics.POLICY}{{model_name="stand-in",{policy}}} 1\n')

    async def complete(self, request):
        tokens = (await request.json())["max_tokens"]
        self.running += 1
        try:
            await asyncio.sleep(tokens * SECONDS_PER_TOKEN)
        finally:
            self.running -= 1
        choice = {"index": 0, "message": {"role": "assistant", "content": "." * tokens}, "finish_reason": "length"}
        return web.json_response({"choices": [choice], "usage": {"completion_tokens": tokens}})


async def serve(host):
    engine = StandInEngine()
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)

    control = grpc.aio.server()
    add_ControlServicer_to_server(engine, control)
    control.add_insecure_port(f"{host}:{CONTROL_PORT}")
    await control.start()

    app = web.Application()
    app.router.add_get("/livez", engine.healthy)
    app.router.add_get("/health", engine.healthy)
    app.router.add_get("/metrics", engine.metrics_page)
    app.router.add_post("/v1/chat/completions", engine.complete)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, host, HTTP_PORT).start()

    await stopping.wait()
    await runner.cleanup()
    await control.stop(grace=None)


if __name__ == "__main__":
    asyncio.run(serve(os.environ[HOST_ENV]))

"""Answers a request from another endpoint."""

import aiohttp
from starlette.requests import Request
from starlette.types import Message, Send

from specfleet_api.generation import Unavailable
from specfleet_gateway.endpoint.meter import Meter
from specfleet_gateway.endpoint.payload import Payload, is_metered
from specfleet_gateway.endpoint.spillover import returned_headers, spilled_fields
from specfleet_gateway.endpoint.state import EndpointState
from specfleet_gateway.endpoint.visit import Visit
from specfleet_gateway.openai.delivery import DISCONNECT, delivering, wait_for_disconnect
from specfleet_gateway.router.admission import own_caller
from specfleet_gateway.router.proxy.body import with_fields
from specfleet_gateway.router.proxy.reply import ProxiedReply
from specfleet_gateway.telemetry.request_log import Spilled, read_origin


async def spill(visit: Visit, state: EndpointState, request: Request, payload: Payload, send: Send) -> None:
    """Raises `Spilled` once a target has answered the client, and returns if all refuse."""
    targets = [target for target in state.spillover.targets if not target.is_resting]
    if not targets:
        return
    path = request.scope["path"]
    metered = is_metered(request.method, path)

    async def send_filtered(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": returned_headers(message["headers"])}
        await send(message)

    meter = Meter(path, payload, visit.usage, send_filtered)
    fields = meter.fields() | spilled_fields(path, payload, visit.client)
    if not payload.model:
        fields["model"] = visit.labels.deployment
    data = with_fields(payload.data, fields)
    with (
        state.surroundings.telemetry.record("spillover", read_origin(request.headers, own_caller())) as record,
        delivering(state.surroundings.buffers, request.scope, meter.send if metered else send_filtered) as delivery,
    ):
        record.attributes["tenant"] = visit.client.name
        record.attributes["deployment"] = visit.labels.deployment
        reply = ProxiedReply(path, delivery, record)
        visit.spilled = True
        try:
            for target in targets:
                head = await state.spillover.open(
                    target, request, data, stream=payload.stream, reply=reply, record=record
                )
                if head:
                    record.attributes["target"] = target.config.url
                    del data
                    async with head.response:
                        await reply.pass_on(head)
                    break
            else:
                if reply.started:
                    raise Unavailable("no other region could go on with the reply")
                visit.spilled = False
                record.outcome = "unavailable"
                return
        except (aiohttp.ClientError, TimeoutError, Unavailable):
            await reply.end_in_error("the reply was cut short, since the region that it spilled over to has failed")
        finally:
            if metered and visit.spilled and not (meter.is_final or meter.refused):
                meter.estimate()
    if reply.cut:
        visit.outcome = "error"
        request.scope["state"][DISCONNECT]()
        await wait_for_disconnect(request.receive)  # uvicorn would log a return before it as an error.
    raise Spilled

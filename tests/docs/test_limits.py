"""The table of limits agrees with the constants."""

import pytest

from specfleet_api import generation
from specfleet_api.policy import K_LIMIT
from specfleet_api.resource import REPLICA_LIMIT
from specfleet_api.settings import STUCK_S, EngineSettings, GatewaySettings
from specfleet_engine.sampling.grammar import MAX_LEXER_STATES
from specfleet_engine.server.output_stream import RESPONSE_BUFFER_BYTES
from specfleet_gateway.generator import MAX_REQUEST_BYTES
from specfleet_gateway.grpc.arrivals import MAX_SLOW_REQUESTS
from specfleet_gateway.openai import body_limits, requests
from specfleet_gateway.router import retries
from specfleet_gateway.router.admission import MAX_OPEN_BYTES, MIN_FURTHER_CHOICES
from specfleet_gateway.router.proxy import body as proxy_body
from specfleet_gateway.server import port_limits
from specfleet_gateway.server.http_server import KEEP_ALIVE_S
from specfleet_gateway.server.listeners import GRPC_IDLE_S
from specfleet_gateway.util.reply_buffers import MAX_UNREAD_BYTES
from specfleet_operator.alerts.receiver import BODY_LIMIT_BYTES, OPEN_LIMIT_BYTES
from specfleet_operator.alerts.store import KEPT_ALERTS
from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("row", "limits"),
    [
        ("Body or gRPC", [MAX_REQUEST_BYTES >> 20]),
        ("In front of vLLM: a body", [proxy_body.MAX_BODY_BYTES >> 20]),
        ("In front of vLLM: commas", [proxy_body.MAX_JSON_VALUES]),
        ("Full replicas", [retries.MAX_REFUSALS]),
        ("Replicas that fail", [retries.MAX_FAILURES]),
        ("Requests that run", [EngineSettings.max_sequences]),
        ("Requests that wait |", [EngineSettings.max_queue]),
        ("Open requests", [GatewaySettings.max_streams, MAX_OPEN_BYTES >> 20]),
        ("Requests that wait for", [GatewaySettings.max_held]),
        ("Time for which they wait", [GatewaySettings.hold_timeout]),
        ("Time for which a client", [port_limits.STALLED_S]),
        ("HTTP connections", [port_limits.MAX_HTTP_CONNECTIONS]),
        ("gRPC connections", [port_limits.MAX_GRPC_CONNECTIONS]),
        ("Time for HTTP headers", [port_limits.HEADER_S]),
        ("Time for which a connection", [KEEP_ALIVE_S, GRPC_IDLE_S]),
        ("gRPC messages that", [MAX_SLOW_REQUESTS]),
        ("`Relay` and", [body_limits.BODY_S, MAX_SLOW_REQUESTS]),
        ("Stream buffer of", [RESPONSE_BUFFER_BYTES >> 20]),
        ("Stream buffers and", [MAX_UNREAD_BYTES >> 20]),
        ("Choices after", [MIN_FURTHER_CHOICES]),
        ("An alert body", [BODY_LIMIT_BYTES >> 20]),
        ("Messages", [generation.MAX_MESSAGE_PARTS]),
        ("Time for the body", [body_limits.BODY_S]),
        ("Bodies that are still", [body_limits.MAX_ARRIVING_BYTES >> 20]),
        ("Open alert bodies", [OPEN_LIMIT_BYTES >> 20]),
        ("Tools", [generation.MAX_TOOLS]),
        ("Choices, over", [requests.MAX_CHOICES]),
        ("Stop strings", [generation.MAX_STOPS, generation.MAX_STOP_CHARS]),
        ("Tokens in", [generation.MAX_LISTED_TOKENS]),
        ("Alternatives", [generation.MAX_TOP_LOGPROBS]),
        ("Log probabilities", [generation.MAX_LOGPROBS]),
        ("A JSON schema", [generation.MAX_SCHEMA_CHARS, generation.MAX_JSON_DEPTH]),
        ("States of the lexer", [MAX_LEXER_STATES]),
        ("Time in one step", [STUCK_S]),
        ("Depth of a draft", [K_LIMIT]),
        ("Alerts kept", [KEPT_ALERTS]),
        ("Replicas |", [REPLICA_LIMIT]),
    ],
)
def test_the_page_has_the_limits_in_force(row, limits):
    page = (ROOT / "docs/reference/limits.md").read_text().partition("\n## ")[0]
    [line] = [line for line in page.splitlines() if f"| {row}" in line]
    assert {str(limit) for limit in limits} <= set(line.replace(",", "").split())

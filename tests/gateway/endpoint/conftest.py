import asyncio

import pytest

from specfleet_gateway.server import http_server
from tests.support.endpoint_process import Lab


@pytest.fixture
async def lab(tmp_path, monkeypatch, caplog):
    """Fails the test if anything in it logs an error, or leaves one to the event loop."""
    monkeypatch.setattr(http_server, "_LINGER_S", 0)
    loop_errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: loop_errors.append(context))
    async with Lab(tmp_path) as started:
        yield started
        assert not [context for context in loop_errors if not _is_lost_wake_up(context)]
    # asyncio's log is then left with the loops of earlier tests, whose garbage may be collected at any time.
    records = [record for record in caplog.get_records("call") if record.name != "asyncio"]
    assert not [record for record in records if record.exc_info or record.levelname == "ERROR"]


def _is_lost_wake_up(context):
    """gRPC wakes every event loop that has used it in this process, and all but the first find nothing to read."""
    return "PollerCompletionQueue" in context["message"] and isinstance(context.get("exception"), BlockingIOError)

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
        assert not [context for context in loop_errors if not _concerns_another_loop(context)]
    # asyncio's log is then left with the loops of earlier tests, whose garbage may be collected at any time.
    records = [record for record in caplog.get_records("call") if record.name != "asyncio"]
    assert not [record for record in records if record.exc_info or record.levelname == "ERROR"]


def _concerns_another_loop(context):
    """gRPC has one queue of results for the whole process, and the event loop that wakes first empties it.

    The other loops then find nothing to read. And a call that an earlier test left may end after its loop has closed.
    """
    error = context.get("exception")
    is_foreign = isinstance(error, BlockingIOError) or str(error) == "Event loop is closed"
    return is_foreign and "PollerCompletionQueue" in context["message"]

import pytest

from specfleet_gateway.server import http_server
from tests.support.endpoint_process import Lab


@pytest.fixture
async def lab(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(http_server, "_LINGER_S", 0)
    async with Lab(tmp_path) as started:
        yield started
    errors = [record for record in caplog.get_records("call") if record.exc_info or record.levelname == "ERROR"]
    assert not [record for record in errors if not _is_lost_wake_up(record)]


def _is_lost_wake_up(record):
    """gRPC wakes every event loop that has used it in this process, and all but the first find nothing to read."""
    return "PollerCompletionQueue" in record.getMessage() and record.exc_info[0] is BlockingIOError

import pytest

from specfleet_gateway.server import http_server
from tests.support.endpoint_process import Lab


@pytest.fixture
async def lab(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(http_server, "_LINGER_S", 0)
    async with Lab(tmp_path) as started:
        yield started
    assert not [record for record in caplog.get_records("call") if record.exc_info or record.levelname == "ERROR"]

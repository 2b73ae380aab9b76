from types import SimpleNamespace

from aiohttp.test_utils import make_mocked_request

from specfleet_api.kube.credentials import load_credentials
from specfleet_operator.alerts.receiver import AlertReceiver
from specfleet_operator.alerts.tokens import AlertTokens


async def test_credentials_that_cannot_be_read_again_are_a_passing_fault(tmp_path, caplog):
    kube = SimpleNamespace(get=lambda *_: load_credentials(str(tmp_path / "gone")))
    receiver = AlertReceiver(
        kube, SimpleNamespace(leading=True), AlertTokens(kube, "system", "alerts"), expiry_s=60, namespace=None
    )
    reply = await receiver.handle(make_mocked_request("POST", "/alerts"))
    assert (reply.status, "see its log" in reply.text, str(tmp_path) in reply.text) == (503, True, False)
    assert "gone does not exist" in caplog.text

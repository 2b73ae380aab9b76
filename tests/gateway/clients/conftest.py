"""The scripted model on an engine and behind a gateway, both with an API key."""

import anthropic
import pytest

from specfleet_api.settings import API_KEY_ENV
from tests.support.gateway import engines, gateway
from tests.support.scripted_model import save_scripted_model

KEY = "sk-clients"


def _with_key(server):
    server.openai = server.openai.with_options(api_key=KEY)
    server.http.headers["authorization"] = f"Bearer {KEY}"
    server.anthropic = anthropic.Anthropic(
        base_url=server.url, api_key=KEY, max_retries=0, http_client=anthropic.DefaultHttpxClient(trust_env=False)
    )
    return server


@pytest.fixture(scope="package")
def engine(tmp_path_factory):
    model = save_scripted_model(tmp_path_factory.mktemp("scripted"))
    flags = ["--alias=org/chat", "--mode=Disabled"]
    with engines(tmp_path_factory.mktemp("engine"), 1, model, *flags, env={API_KEY_ENV: KEY}) as (started,):
        yield _with_key(started.wait_ready())
        assert "Traceback" not in started.stderr


@pytest.fixture(scope="package")
def router(engine, tmp_path_factory):
    with gateway(tmp_path_factory.mktemp("gateway"), [engine], "--alias=org/chat", env={API_KEY_ENV: KEY}) as started:
        yield _with_key(started)


@pytest.fixture(params=["engine", "router"])
def front(request):
    return request.getfixturevalue(request.param)

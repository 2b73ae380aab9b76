"""The middleware that hides a model's folder, around an application with vLLM's state. Real vLLM is in tests/e2e."""

from types import SimpleNamespace

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from specfleet_vllm.served_name import HidePath

FOLDER = "/cache/hub/v7"


def test_cards_and_errors_name_the_served_name_and_a_reply_stays_as_it_is():
    app = Starlette(
        routes=[Route("/{status:int}", lambda request: JSONResponse(FOLDER, request.path_params["status"]))]
    )
    cards = [SimpleNamespace(name=name, model_path=FOLDER) for name in ("chat-large", "chat")]
    app.state.openai_serving_models = SimpleNamespace(base_model_paths=cards)
    app.add_middleware(HidePath)
    with TestClient(app) as client:
        error = client.get("/400")
        assert (error.json(), int(error.headers["content-length"])) == ("chat-large", len(error.content))
        assert client.get("/200").json() == FOLDER
    assert [card.model_path for card in cards] == ["chat-large"] * 2

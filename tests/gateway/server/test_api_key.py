import grpc
import openai
import pytest

from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.settings import API_KEY_ENV
from specfleet_store.tenants import Tenant, gateway_token
from tests.support.server import AUTH, TOKEN, Server, greedy

KEY = "sk-0123456789"
WRONG = ["", "Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY[:-1]}", f"Bearer {KEY}0", f"Bearer {TOKEN}"]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny):
    env = {API_KEY_ENV: f"\ufeff{KEY}\r\n"}  # as a Secret made from a saved file
    with Server(tmp_path_factory.mktemp("guarded"), tiny.target, "--require-api-key", env=env) as server:
        yield server.wait_ready()
        assert "Traceback" not in server.stderr
        assert KEY not in server.stderr


def test_the_openai_client_needs_the_key(guarded):
    chat = {"model": guarded.model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    client = guarded.openai.with_options(api_key=KEY)
    assert client.models.list().data[0].id == guarded.model
    streamed = "".join(
        c.choices[0].delta.content or "" for c in client.chat.completions.create(**chat, seed=1, stream=True)
    )
    assert streamed == client.chat.completions.create(**chat, seed=1).choices[0].message.content
    for call in (guarded.openai.models.list, guarded.complete, lambda: guarded.openai.chat.completions.create(**chat)):
        with pytest.raises(openai.AuthenticationError) as caught:
            call()
        assert (caught.value.code, caught.value.response.headers["www-authenticate"]) == ("invalid_api_key", "Bearer")


def test_the_gateway_token_opens_inference_in_place_of_the_key_and_not_control(guarded):
    token = gateway_token(TOKEN)
    metadata = (("authorization", f"Bearer {token}"),)
    assert guarded.openai.with_options(api_key=token).models.list().data
    assert list(guarded.generation.Generate(greedy("Once", 1, tenant="a"), metadata=metadata))
    with pytest.raises(grpc.RpcError) as caught:
        guarded.control.GetPolicy(pb.GetPolicyRequest(), metadata=metadata)
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("secret", [KEY, TOKEN, gateway_token("another engine's")])
def test_no_other_secret_may_name_a_tenant_or_its_priority(guarded, secret):
    authorization = {"authorization": f"Bearer {secret}"}
    for name, value in Tenant("a", -1).headers().items():
        assert guarded.http.get("/v1/models", headers=authorization | {name: value}).status_code == 401
    metadata = tuple(authorization.items())
    for request in (greedy("Once", 1, tenant="a"), greedy("Once", 1, tenant_priority=-1)):
        generate = guarded.generation.Generate(request, metadata=metadata)
        for call in (generate, guarded.generation.Relay(iter([pb.Relayed(request=request)]), metadata=metadata)):
            with pytest.raises(grpc.RpcError) as caught:
                list(call)
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("path", ["/v1/completions", "/tokenize", "/detokenize", "/health/x", "/nothing"])
def test_every_other_route_is_guarded_before_its_body_is_read(guarded, path):
    for header in [*WRONG, b"Bearer \xff\xfe"]:
        assert guarded.http.post(path, content="{", headers={"authorization": header}).status_code == 401
    assert guarded.http.post(path, content="{", headers={"authorization": f"bearer {KEY}"}).status_code in (400, 404)


def test_grpc_generation_needs_the_key(guarded):
    for metadata in [(), *([("authorization", header)] for header in WRONG)]:
        assert guarded.generation.Generate(greedy("a", 2), metadata=metadata).code() == grpc.StatusCode.UNAUTHENTICATED
    replies = list(guarded.generation.Generate(greedy("a", 2), metadata=[("authorization", f"Bearer {KEY}")]))
    assert replies[-1].completion_tokens == 2


def test_probes_and_scrapers_need_no_key(guarded):
    assert [guarded.http.get(path).status_code for path in ("/health", "/livez", "/metrics")] == [200] * 3
    assert guarded.grpc_serving()


def test_the_key_does_not_open_control(guarded):
    assert guarded.control.GetPolicy(pb.GetPolicyRequest(), metadata=AUTH).mode == "adaptive"
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        guarded.control.GetPolicy(pb.GetPolicyRequest(), metadata=[("authorization", f"Bearer {KEY}")])

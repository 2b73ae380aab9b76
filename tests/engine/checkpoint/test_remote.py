"""Models at `s3://` and `oci://` URLs, wherever the engine and the commands take a model."""

import json
import signal
from pathlib import Path

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from specfleet_api.settings import Device, StartupError
from specfleet_cli.main import app
from specfleet_engine.learning.round import RoundSettings, learn
from specfleet_engine.llm import LLM
from specfleet_store.samples import write_samples
from specfleet_store.store import open_store
from specfleet_store.weights.variables import REGISTRY_AUTH_ENV
from tests.support.adapters import save_adapter
from tests.support.faulty_proxy import FaultyProxy
from tests.support.gguf import convert
from tests.support.model_stores import docker_config
from tests.support.plan import resource
from tests.support.replies import greedy_samples, origin_of
from tests.support.server import Server
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
SMALL = {"device": "cpu", "dtype": "float32", "kv_size": "16Mi"}


@pytest.fixture
def cache(tmp_path, monkeypatch, minio, registry):
    """An empty model cache. This process can then reach both stores."""
    for name, value in (minio.environment | {REGISTRY_AUTH_ENV: docker_config(registry.host)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def replies(llm):
    chunks = llm.generate(["Once", "Once"], model=["", "sql"], max_tokens=12, temperature=0)
    return [chunk.token_ids for chunk in chunks], llm.engine.info.fingerprint


def test_a_target_a_draft_and_an_adapter_answer_as_their_folders_do(tiny, cache, minio, registry, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", tiny.target)
    adapter_url = registry.push(adapter)
    digest = registry.oras("resolve", adapter_url.removeprefix("oci://")).strip()
    adapters = {"sql": f"{adapter_url}@{digest}"}
    remote = LLM(minio.upload(tiny.target), draft=registry.push(tiny.draft), adapters=adapters, **SMALL)
    assert replies(remote) == replies(LLM(tiny.target, adapters={"sql": adapter}, **SMALL))


@pytest.mark.full
@pytest.mark.parametrize("store", ["minio", "registry"])
def test_the_trainer_starts_from_a_draft_in_a_store(tiny, cache, minio, registry, tmp_path, store):
    url = minio.upload(tiny.useless_draft) if store == "minio" else registry.push(tiny.useless_draft)
    samples = greedy_samples(tiny.target, 3) * 36
    write_samples(open_store(str(tmp_path / "samples")), origin_of(tiny.target), samples, captured_at=1000)
    card = learn(RoundSettings(str(tmp_path / "samples"), url, str(tmp_path / "out"), 10_000, device=Device.CPU))
    assert card.parent == url and card.acceptance_after > card.acceptance_before


@pytest.mark.full
def test_gguf_in_a_store_is_a_draft_and_no_target(tiny, cache, minio, registry, tmp_path):
    (tmp_path / "gguf").mkdir()
    convert(tiny.draft, tmp_path / "gguf/draft.gguf")
    for url in (f"{minio.upload(tmp_path / 'gguf')}/draft.gguf", registry.push(tmp_path / "gguf")):
        LLM(tiny.target, draft=url, **SMALL)
        with pytest.raises(StartupError, match="can only be a draft"):
            LLM(url, **SMALL)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "gs://bucket/model"}, "no other scheme works"),
        ({"draft": "https://example.invalid/draft"}, "no other scheme works"),
        ({"adapters": {"sql": "hf://org/sql"}}, "no other scheme works"),
        ({"model": "s3://bucket/model", "revision": "v2"}, "has no revision"),
        ({"served_name": "a b"}, "--served-name takes up to 128 letters"),
    ],
)
def test_a_bad_name_is_refused(tiny, cache, settings, cause):
    with pytest.raises(StartupError, match=cause):
        LLM(**{"model": tiny.target} | settings, **SMALL)


@pytest.mark.full
@pytest.mark.parametrize("runtime", ["Specfleet", "vLLM"])
def test_a_plan_is_that_of_the_folders_and_fetches_no_weights(tiny, cache, minio, registry, tmp_path, runtime):
    def plan(target, draft):
        spec = {"runtime": runtime, "target": {"model": target}, "draft": {"model": draft}}
        (tmp_path / "chat.yaml").write_text(json.dumps(resource(spec)))
        result = CliRunner().invoke(app, ["plan", "-f", str(tmp_path / "chat.yaml"), "--gpu=L4", "--json"])
        assert result.exit_code == 0, result.output
        return result.stdout.replace(target, "").replace(draft, "")

    assert plan(minio.upload(tiny.target), registry.push(tiny.draft)) == plan(tiny.target, tiny.draft)
    assert list(cache.rglob("config.json")) and not list(cache.rglob("*.safetensors"))


@pytest.mark.full
def test_serve_leaves_no_part_after_sigterm_and_later_starts_without_its_store(tiny, minio, tmp_path):
    url = minio.upload(tiny.target)
    cache = tmp_path / "cache"
    with FaultyProxy(minio.host) as proxy:
        env = minio.environment | {"AWS_ENDPOINT_URL": f"http://{proxy.host}", "HF_HUB_CACHE": str(cache)}
        proxy.holds = True
        proxy.total_bytes = 50_000
        with Server(tmp_path, url, env=env) as server:
            eventually(lambda: proxy.held)
            assert list(cache.rglob("*.part"))
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait() == 0
        assert not list(cache.rglob("parts"))
        proxy.release()
        with Server(tmp_path, url, "--tensor-parallel=2", env=env) as server:
            assert server.wait_ready().complete().model == url
        assert proxy.sent_bytes == 50_000 + Path(tiny.target, "model.safetensors").stat().st_size
    with Server(tmp_path, url, "--served-name=chat-large", env=env) as server:
        server.model = "chat-large"
        assert server.wait_ready().complete().model == "chat-large"
        assert "as it is in the cache" in server.stderr
        assert not any(
            "bucket-" in server.http.get(path).text for path in ("/v1/models", "/tokenizer_info", "/metrics")
        )

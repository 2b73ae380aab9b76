import json
import os
import random

import pytest

from specfleet_store.weights.download import Download
from specfleet_store.weights.transfer import Tuning
from specfleet_store.weights.variables import REGISTRY_AUTH_ENV
from tests.support.faulty_proxy import FaultyProxy
from tests.support.model_stores import docker_config


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """No test sees the user's credentials, and one that names no S3 server reaches none."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "SPECFLEET_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))


@pytest.fixture
def model(tmp_path):
    """A folder that is laid out as a model of two shards, which hold 600,000 bytes each."""
    folder = tmp_path / "model"
    (folder / "additional_chat_templates").mkdir(parents=True)
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for shard in shards:
        (folder / shard).write_bytes(random.Random(shard).randbytes(600_000))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "merges.txt").write_text("")
    (folder / "additional_chat_templates/tool use+é.jinja").write_text("{{ tools }}")
    return folder


@pytest.fixture
def cache(tmp_path):
    """The model cache. However a test ends, it holds no part file."""
    yield tmp_path / "cache"
    assert not list((tmp_path / "cache").glob("*/*/parts/*"))


@pytest.fixture
def fetch(cache):
    """Downloads in ranges of 200,000 bytes, with no wait between tries."""

    def run(url, range_bytes=200_000, **options):
        return Download(url, cache, tuning=Tuning(range_bytes, (0, 0))).run(**options)

    return run


@pytest.fixture
def s3(minio, monkeypatch):
    _use_minio(minio, monkeypatch)
    return minio


@pytest.fixture
def oci(registry, monkeypatch):
    monkeypatch.setenv(REGISTRY_AUTH_ENV, docker_config(registry.host))
    return registry


class Published:
    """A model in a store behind a `FaultyProxy`. `publish` puts its folder there again."""

    def __init__(self, url, proxy, publish):
        self.url = url
        self.proxy = proxy
        self.publish = publish


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.full), "oci"])
def published(request, model, monkeypatch):
    server = request.getfixturevalue("registry" if request.param == "oci" else "minio")
    with FaultyProxy(server.host) as proxy:
        if request.param == "oci":
            url = server.push(model)
            monkeypatch.setenv(REGISTRY_AUTH_ENV, docker_config(proxy.host))
            yield Published(url.replace(server.host, proxy.host), proxy, lambda: server.push(model, url=url))
        else:
            url = server.upload(model)
            _use_minio(server, monkeypatch)
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.host}")
            yield Published(url, proxy, lambda: server.upload(model, url))


def _use_minio(minio, monkeypatch):
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)

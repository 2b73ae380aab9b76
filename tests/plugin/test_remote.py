"""How the plugin fetches from a real registry. Real vLLM then serves such models in tests/e2e."""

import asyncio
from argparse import Namespace
from pathlib import Path

import pytest
from huggingface_hub import constants

from specfleet_store.weights.variables import REGISTRY_AUTH_ENV
from specfleet_vllm import failures, remote
from tests.support.faulty_proxy import FaultyProxy
from tests.support.model_stores import docker_config
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def proxy(registry, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with FaultyProxy(registry.host) as proxy:
        monkeypatch.setenv(REGISTRY_AUTH_ENV, docker_config(proxy.host))
        yield proxy


@pytest.fixture
def url(registry, proxy, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    (tmp_path / "model/model.safetensors").write_bytes(bytes(200_000))
    return registry.push(tmp_path / "model").replace(registry.host, proxy.host)


def test_vllm_gets_folders_and_never_a_url(url):
    args = Namespace(model=url, model_tag=url, revision=None)
    speculation = remote.fetch_models(args, {"model": url, "num_speculative_tokens": 2})
    assert args.model == args.model_tag == speculation["model"] and Path(args.model, "model.safetensors").is_file()
    with pytest.raises(failures.StartupError, match="no other scheme works"):
        remote.fetch_models(Namespace(model="gs://bucket/model", revision=None), None)


async def test_an_adapter_that_is_no_longer_wanted_leaves_no_part_file(url, proxy, tmp_path):
    proxy.holds = True
    proxy.total_bytes = 10
    task = asyncio.create_task(remote.fetch_in_thread(url, None))
    await asyncio.to_thread(eventually, lambda: proxy.held)
    assert list(tmp_path.rglob("*.part"))
    task.cancel()
    await asyncio.wait([task])
    assert not list(tmp_path.rglob("parts"))
    proxy.release()  # The loop would otherwise wait for the download's thread to time out.

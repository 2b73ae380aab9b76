"""Fixtures and settings for every test. `make gpu-check` loads this too, so it imports only pytest at the top."""

import os
import shutil

import pytest


def _has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    import torch

    return torch.cuda.is_available()


if os.environ.get("TRITON_INTERPRET") != "0" and not _has_gpu():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under pytest-xdist, keeps each file on one worker, and starts with the long groups that share a cluster."""
    if not config.pluginmanager.hasplugin("xdist"):
        return
    items.sort(key=lambda item: item.get_closest_marker("xdist_group") is None)
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


def pytest_configure(config):
    config.addinivalue_line("markers", "vllm(*models): runs beside real vLLM, cut off once these models are fetched")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    if not item.get_closest_marker("vllm"):
        return None
    from tests.support.isolated_tests import run_in_namespace

    return run_in_namespace(item)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny target model, a good draft and a useless one."""
    from tests.support.tiny_models import make_models  # imports torch, which most operator tests never need

    return make_models(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def server(tmp_path_factory, tiny):
    """One `specfleet serve` process that tests share."""
    from tests.support.server import Server  # imports the clients, which a GPU host need not have

    flags = [f"--draft={tiny.draft}", "--mode=Fixed", "--k=3", "--max-k=8", "--max-sequences=4", "--max-queue=2"]
    with Server(tmp_path_factory.mktemp("server"), tiny.target, *flags, "--alias=chat", "--host-offload=1Mi") as server:
        yield server.wait_ready()
        assert "Traceback" not in server.stderr


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """One S3 server that tests share."""
    from tests.support.s3 import S3Server

    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """One MinIO that tests share."""
    from tests.support.model_stores import Minio

    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """One OCI registry that tests share."""
    from tests.support.model_stores import Registry

    with Registry(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    """The URL of a prefix in a new bucket. It sets the variables by which boto3 in this process reaches it."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return f"{s3_server.new_bucket()}/some/prefix"

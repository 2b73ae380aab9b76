"""Capture behind the middleware, with an engine that stands in for vLLM's. `server_checks.py` runs it on real ones."""

import json
import subprocess
import sys
from argparse import ArgumentParser
from types import SimpleNamespace

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from specfleet_api import settings as api_settings
from specfleet_store.samples import Origin, Sample, sample_files, write_samples
from specfleet_store.store import FolderStore
from specfleet_vllm import capture_settings
from specfleet_vllm.access import Secrets
from specfleet_vllm.capture import Capture
from specfleet_vllm.capture_settings import CaptureSettings
from specfleet_vllm.drain import Drain
from specfleet_vllm.failures import StartupError
from specfleet_vllm.middleware import Middleware, ServerState
from tests.plugin.made_up_vllm import write_package
from tests.plugin.server_checks import stored_samples

TEXT = {"type": "token", "prompt_token_ids": [1, 2]}


def output(*choices):
    """A `RequestOutput` of choices that are each an index, token ids and a finish reason."""
    names = ("index", "token_ids", "finish_reason")
    outputs = [SimpleNamespace(**dict(zip(names, choice, strict=True))) for choice in choices]
    return SimpleNamespace(prompt_token_ids=[1, 2], outputs=outputs)


class Engine:
    def __init__(self, method="draft_model"):
        self.vllm_config = SimpleNamespace(speculative_config=method and SimpleNamespace(method=method))
        self.outputs = [output((0, [7, 8], "stop"))]
        self.open_requests = 0

    def get_tokenizer(self):
        return SimpleNamespace(vocab_size=100, convert_ids_to_tokens=lambda ids: [f"piece {each}" for each in ids])

    async def generate(self, prompt, sampling_params, request_id, *, lora_request=None):
        self.open_requests += 1
        try:
            for each in self.outputs:
                yield each
        finally:
            self.open_requests -= 1


class Server:
    """Every route generates. A test sets what vLLM would pass to the engine, and after which output its client goes."""

    def __init__(self, store, package, engine=None, ratio=1.0):
        self.store = store
        self.engine = engine or Engine()
        self.prompt = TEXT
        self.lora = None
        self.kind = "FINAL_ONLY"
        self.leaves_after = None
        self.capture = Capture(CaptureSettings(str(store), ratio, 3600, 2**20), "org/target", package)
        self.capture.start(SimpleNamespace(state=SimpleNamespace(engine_client=self.engine)))
        state = ServerState(Secrets("key"), Secrets("token"), Drain(print), print, capture=self.capture)
        transport = httpx.ASGITransport(Middleware(self._vllm, state))
        self._client = httpx.AsyncClient(transport=transport, base_url="http://pod")

    async def _vllm(self, scope, receive, send):
        await Request(scope, receive).body()
        params = SimpleNamespace(temperature=0.5, output_kind=SimpleNamespace(name=self.kind))
        outputs = self.engine.generate(self.prompt, params, "id", lora_request=self.lora)
        count = 0
        async for _ in outputs:
            count += 1
            if count == self.leaves_after:
                await outputs.aclose()
        await JSONResponse(count)(scope, receive, send)

    async def replies_kept(self, body=b"{}", path="/v1/completions"):
        """Makes one request, which must get all of its outputs, and stops the server."""
        response = await self._client.post(path, content=body)
        assert response.json() == (self.leaves_after or len(self.engine.outputs))
        self.capture.close()
        return [sample["reply"] for sample in stored_samples(self.store)] if self.store.is_dir() else []


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return write_package(tmp_path_factory.mktemp("vllm"))


@pytest.fixture
def server(tmp_path, package):
    return Server(tmp_path, package)


@pytest.mark.parametrize("body", [{}, {"user": "ann"}, {"store": True, "cache_salt": None}])
async def test_a_finished_reply_is_written_when_the_server_stops(server, tmp_path, body):
    await server.replies_kept(json.dumps(body))
    [file] = tmp_path.glob("samples/*")
    origin, sample = map(json.loads, file.read_text().splitlines())
    assert (origin["target"], origin["pieces"]["90"]) == ("org/target", "piece 90")
    assert (sample["prompt"], sample["reply"], sample["temperature"]) == ([1, 2], [7, 8], 0.5)
    assert (server.capture.labels["state"], server.capture.captured_tokens) == ("on", 2)


@pytest.mark.parametrize(
    "body",
    [
        '{"cache_salt": "a"}',
        '{"cache_salt": "a", "user": "ann"}',
        '{"store": false}',
        '{"store": "false"}',
        '{"store": 0}',
        '{"previous_response_id": "resp_1"}',
        '{"use_beam_search": true}',
        "[]",
        "prompt=a",
    ],
)
async def test_a_body_that_opts_out_or_cannot_be_read_is_not_captured(server, body):
    assert await server.replies_kept(body) == []


@pytest.mark.parametrize("path", ["/cohere/v2/chat", "/inference/v1/generate", "/generative_scoring"])
async def test_a_route_that_is_not_listed_is_not_captured(server, path):
    assert await server.replies_kept(path=path) == []


async def test_a_request_inherits_nothing_from_the_one_before_it(server):
    with server.capture.request("/v1/completions", b"{}"):
        assert await server.replies_kept(path="/cohere/v2/chat") == []


@pytest.mark.parametrize(
    "change", [{"prompt": TEXT | {"type": "multimodal"}}, {"prompt": TEXT | {"type": "embeds"}}, {"lora": "sql"}]
)
async def test_media_embeddings_and_adapters_are_not_captured(server, change):
    vars(server).update(change)
    assert await server.replies_kept() == []


@pytest.mark.parametrize(("kind", "last_tokens"), [("DELTA", [6]), ("CUMULATIVE", [5, 6])])
async def test_each_streamed_choice_that_ends_well_is_a_sample(server, kind, last_tokens):
    server.kind = kind
    server.engine.outputs = [
        output((0, [5], None), (1, [9], "length")),
        output((2, [3], "abort"), (3, [4], "error")),
        output((0, last_tokens, "stop")),
    ]
    assert await server.replies_kept() == [[9], [5, 6]]


async def test_a_client_that_leaves_still_ends_its_request_and_gives_no_sample(server):
    server.engine.outputs = [output((0, [5], None)), output((0, [6], "stop"))]
    server.leaves_after = 1
    assert await server.replies_kept() == []
    assert server.engine.open_requests == 0


async def test_a_ratio_of_zero_captures_nothing(tmp_path, package):
    assert await Server(tmp_path, package, ratio=0).replies_kept() == []


@pytest.mark.parametrize("method", [None, "ngram"])
async def test_a_server_without_a_draft_model_captures(tmp_path, package, method):
    assert await Server(tmp_path, package, Engine(method)).replies_kept() == [[7, 8]]


@pytest.mark.parametrize("method", ["eagle3", "dflash", "mtp", "medusa"])
async def test_with_a_head_nothing_is_captured_and_old_samples_still_expire(tmp_path, package, method):
    write_samples(FolderStore(tmp_path), Origin("org/target", {}), [Sample([1], [2])], captured_at=0)
    server = Server(tmp_path, package, Engine(method))
    await server.replies_kept()
    assert (server.capture.labels["state"], sample_files(FolderStore(tmp_path))) == ("head", [])


async def test_a_broken_store_loses_samples_and_nothing_else(tmp_path, package):
    (tmp_path / "file").touch()
    server = Server(tmp_path / "file", package)
    await server.replies_kept()
    assert (server.capture.captured_tokens, server.capture.lost_tokens) == (0, 2)
    assert server.capture.labels["state"] == "failing"
    assert "Not a directory" in server.capture.labels["reason"]


async def test_a_vllm_whose_source_has_changed_serves_and_gives_the_reason(tmp_path):
    package = write_package(tmp_path / "vllm")
    (package / "outputs.py").unlink()
    server = Server(tmp_path / "store", package)
    assert await server.replies_kept() == []
    assert server.capture.labels == {"state": "failing", "reason": "vllm/outputs.py no longer defines RequestOutput"}


async def test_an_engine_that_cannot_be_watched_serves_and_gives_the_reason(tmp_path, package):
    engine = Engine()
    del engine.vllm_config
    server = Server(tmp_path, package, engine)
    assert await server.replies_kept() == []
    assert "vllm_config" in server.capture.labels["reason"]


async def test_outputs_that_cannot_be_read_are_served_and_never_quoted(server):
    server.engine.outputs = [output((0, ["a secret"], "stop"))]
    assert await server.replies_kept() == []
    assert server.capture.labels == {"state": "failing", "reason": "vLLM's replies cannot be read: ValueError"}


def read_flags(*flags):
    parser = ArgumentParser()
    capture_settings.add_flags(parser)
    return capture_settings.read(parser.parse_args(flags))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"capture_retention": "604800s", "capture_max_size": "1000", "capture_ratio": 0.1},
        {"capture_retention": "1h30m", "capture_max_size": "1.5G"},
        {"capture_max_size": "512MiB"},
    ],
)
def test_the_flags_mean_what_they_do_for_the_bundled_engine(fields):
    theirs = api_settings.CaptureSettings("store", **fields)
    ours = read_flags("--capture=store", *(f"{api_settings.flag(name)}={value}" for name, value in fields.items()))
    assert ours == CaptureSettings("store", theirs.capture_ratio, theirs.retention_s, theirs.max_bytes)


@pytest.mark.parametrize(
    "flag",
    [
        "--capture=gs://bucket/prefix",
        "--capture=s3:///prefix",
        "--capture-ratio=2",
        "--capture-ratio=nan",
        "--capture-retention=7d",
        "--capture-retention=0s",
        "--capture-max-size=lots",
        "--capture-max-size=0",
    ],
)
def test_a_bad_value_names_its_flag(flag):
    with pytest.raises(StartupError, match=f"{flag.partition('=')[0]} must be"):
        read_flags("--capture=store", flag)


def test_the_other_flags_need_a_store():
    assert read_flags() is None
    for flag in ("--capture-ratio=0.5", "--learned-draft=0123456789abcdef/v1"):
        with pytest.raises(StartupError, match="needs a folder or URL in --capture"):
            read_flags(flag)


def test_the_plugin_starts_without_boto3_which_vllms_cpu_image_lacks():
    modules = ", ".join(f"specfleet_vllm.{name}" for name in ("launcher", "middleware", "metrics", "learned", "remote"))
    code = f"import sys; sys.modules.update(boto3=None, botocore=None); import {modules}"
    subprocess.run([sys.executable, "-c", code], check=True)

"""What `test_lowest_versions` runs beside other tests. The file's name keeps it out of an ordinary run."""

import importlib
import json
import pkgutil
import re

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

from specfleet_api.settings import API_KEY_ENV
from specfleet_cli.main import app
from specfleet_cli.plan.vllm.checkpoint import read_checkpoint
from specfleet_cli.plan.vllm.weights import weight_size
from specfleet_store.store import open_store
from tests.support.engine import oracle_greedy
from tests.support.gguf import convert
from tests.support.paths import ROOT
from tests.support.plan import resource
from tests.support.server import Server, greedy
from tests.support.tiny_models import save_model


@pytest.mark.parametrize("root", ["api", "gateway", "engine", "operator", "cli"])
def test_every_module_can_be_imported(root):
    modules = pkgutil.walk_packages([str(ROOT / root / f"specfleet_{root}")], f"specfleet_{root}.")
    # The kernels' C libraries lie among the modules.
    names = [module.name for module in modules if not re.search(r"\.(__main__|lib\w+)$", module.name)]
    assert [importlib.import_module(name).__name__ for name in names] == names != []


def test_the_store_works_with_a_bucket(s3_url):
    store = open_store(s3_url)
    store.write("a/b", b"data")
    assert [store.read(entry.key) for entry in store.entries("a")] == [b"data"]


def test_the_commands_show_their_help_and_plan_runs(tiny):
    for command in ("serve", "gateway", "operator", "bench"):
        assert "Usage" in CliRunner().invoke(app, [command, "--help"], catch_exceptions=False).output
    manifest = json.dumps(resource({"target": {"model": tiny.target}}))
    assert "predicted to fit" in CliRunner().invoke(app, ["plan", "-f", "-", "--gpu=L4"], input=manifest).output


def test_plan_counts_a_tied_embedding_once(tmp_path):
    folder = save_model(tmp_path, tie_word_embeddings=True)
    stored_bytes = sum(tensor.nbytes for tensor in load_file(tmp_path / "model.safetensors").values())
    assert weight_size(read_checkpoint(folder, None, None), 4, to_fp8=False).size_bytes == stored_bytes


def test_a_server_with_a_draft_answers_over_http_and_grpc_and_drains(tiny, tmp_path):
    draft, _ = convert(tiny.draft, tmp_path / "draft.gguf")
    with Server(tmp_path, tiny.target, f"--draft={draft}") as server:
        server.wait_ready()
        request = greedy("", 8)
        request.tokens.ids.extend([5, 6])
        chunks = server.generation.Generate(request)
        assert tuple(token for chunk in chunks for token in chunk.token_ids) == oracle_greedy(tiny.target, [5, 6], 8)
        schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["a b"]}}}
        stream = server.openai.chat.completions.create(
            model=tiny.target, messages=[{"role": "user", "content": "hi"}], response_format=schema, stream=True
        )
        assert json.loads("".join(chunk.choices[0].delta.content or "" for chunk in stream)) == "a b"
        assert server.http.post("/v1/completions", json={"model": tiny.target, "prompt": {}}).status_code == 400
        assert "specfleet_" in server.http.get("/metrics").text
        server.process.terminate()
        assert server.process.wait() == 0 and "Traceback" not in server.stderr


def test_a_server_with_an_api_key_answers_on_each_api(tiny, tmp_path):
    messages = [{"role": "user", "content": "hi"}]
    bodies = {
        "/v1/chat/completions": {"messages": messages, "max_tokens": 4},
        "/v1/messages": {"messages": messages, "max_tokens": 4},
        "/v1/responses": {"input": "hi", "max_output_tokens": 16},
    }
    with Server(tmp_path, tiny.target, env={API_KEY_ENV: "key"}) as server:
        server.wait_ready()
        for path, body in bodies.items():
            body = body | {"model": tiny.target}
            assert server.http.post(path, json=body).status_code == 401
            assert server.http.post(path, json=body, headers={"authorization": "Bearer key"}).status_code == 200
        assert "Traceback" not in server.stderr

"""What `test_lowest_versions` runs beside other tests. The file's name keeps it out of an ordinary run."""

import importlib
import json
import pkgutil
import re

import pytest
from typer.testing import CliRunner

from specfleet_cli.main import app
from specfleet_store.store import open_store
from tests.support.engine import oracle_greedy
from tests.support.gguf import convert
from tests.support.paths import ROOT
from tests.support.plan import resource
from tests.support.server import Server, greedy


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

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys

import pytest
from aiohttp import web
from typer.testing import CliRunner

from specfleet_cli.main import app
from tests.support.bench_server import END, TOKEN, WHOLE, fake_server, never, stream
from tests.support.cli import start


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def closed_port_url():
    """A port that is ours and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def bench(url, *flags):
    return CliRunner().invoke(app, ["bench", f"--url={url}", *flags], catch_exceptions=False)


def test_a_sweep_reports_in_three_forms(server, folder):
    flags = ["--concurrency=1,6", "--rate=200", "--requests=4", "--max-tokens=24", "--ignore-eos"]
    result = bench(f"{server.url}/v1", *flags, "--json=out.json", "--html=out.html")
    assert result.exit_code == 0, result.output
    report = json.loads((folder / "out.json").read_text())
    page = (folder / "out.html").read_text()
    assert (report["format_version"], report["complete"], report["options"]["model"]) == (1, True, server.model)
    assert [(*level["load"].values(), level["requests"]) for level in report["levels"]] == [
        (1, None, 4),
        (6, None, 6),
        (None, 200, 4),
    ]
    for level in report["levels"]:
        assert (level["failed"], level["output_tokens"]) == (0, 24 * level["requests"])
        assert 0 < level["ttft_s"]["p50"] <= level["ttft_s"]["p95"] <= level["ttft_s"]["p99"]
        stats = level["speculation"]
        assert 0 < stats["accepted_of_drafted"] <= stats["acceptance"] <= 1 < stats["tokens_per_step"] <= 4
        assert all(f"{level['tokens_per_s']:,.1f}" in text for text in (result.stdout, page))
    assert page.count("<svg") == 10
    assert not re.search(r'<script|src=|href="[^#]|url\([^#]', page)


def test_a_shape_fixes_the_length_of_replies(server, folder):
    assert bench(server.url, "--shape=4-9:20", "--concurrency=2", "--requests=3", "--json=out.json").exit_code == 0
    report = json.loads((folder / "out.json").read_text())
    assert (report["options"]["chat"], report["levels"][0]["output_tokens"]) == (False, 60)


def test_failed_requests_are_counted_and_named(server, folder):
    (folder / "p.txt").write_text(f"fits\n{'x' * 3000}\n")
    result = bench(server.url, "--prompts=p.txt", "--concurrency=1", "--requests=4", "--max-tokens=2")
    assert result.exit_code == 1
    assert "1 at once: 2 failed: HTTP 400: " in result.stdout


def test_a_wrong_model_stops_the_run_and_keeps_an_old_report(server, folder):
    (folder / "old.json").write_text("old")
    result = bench(server.url, "--model=other", "--json=old.json", "--html=new.html")
    assert result.exit_code == 1
    assert re.fullmatch(r"error: the first request .* HTTP 404: .*other.*\n", result.stderr)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"old.json": "old"}


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ([], 1, "cannot reach"),
        (["--model=m"], 1, "connection failed"),
        (["--json=missing/out.json"], 1, "cannot write missing/out.json"),
        (["--html=."], 1, "cannot write ."),
        (["--json=out", "--html=./out"], 1, "named twice"),
        (["--prompts=p.txt", "--json=p.txt"], 1, "named twice"),
        (["--prompts=missing.txt"], 1, "cannot read missing.txt"),
        (["--api-key=a\nb"], 1, "API key"),
        (["--shape=9-8:1"], 1, "--shape takes"),
        (["--shape=short", "--prompts=p.txt"], 2, "Invalid value"),
        (["--json=out.json", "quality", "./absent"], 2, "does not apply"),
        *(([flag], 2, "Invalid value") for flag in ("--concurrency=0", "--concurrency=1.5", "--concurrency=")),
        *(([flag], 2, "Invalid value") for flag in ("--rate=nan", "--temperature=nan", "--timeout=0")),
        *(([flag], 2, "Invalid value") for flag in ("--extra-body=[]", "--extra-body={", "--requests=0")),
    ],
)
def test_a_mistake_is_named_before_the_run(closed_port_url, folder, flags, status, message):
    (folder / "p.txt").write_text("Hello")
    result = bench(closed_port_url, *flags)
    assert result.exit_code == status
    assert message in result.stderr
    assert [path.name for path in folder.iterdir()] == ["p.txt"]


@pytest.mark.parametrize("name", ["absent.txt", "a" * 300], ids=["absent", "too long"])
def test_a_missing_text_is_not_taken_for_an_output(folder, name):
    result = CliRunner().invoke(app, ["bench", "quality", "./model", f"--text={name}", "--json=out.json"])
    assert (result.exit_code, [*folder.iterdir()]) == (1, [])
    assert result.stderr.startswith(f"error: cannot read {name}")


async def test_a_servers_words_stay_text_and_no_metrics_means_unknown(folder):
    words = "[/red]<script>:smile:"

    def reply(number):
        return web.Response(status=500, text=words) if number else stream(*WHOLE)

    flags = ["--concurrency=1", "--api-key=hush", "--json=out.json", "--html=out.html"]
    async with fake_server(reply, model=f"{words}\x1b\ud800") as odd:
        result = await asyncio.to_thread(bench, odd.url, *flags)
    report = (folder / "out.json").read_text()
    page = (folder / "out.html").read_text()
    assert result.stdout.count(words) == 2
    assert "\x1b" not in result.stdout
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "hush" not in result.output + report + page
    [level] = json.loads(report)["levels"]
    assert {*level["speculation"].values(), *level["ttft_s"].values()} == {None}


async def test_a_server_without_usage_is_an_error():
    async with fake_server(lambda _: stream(TOKEN, END, "[DONE]")) as mute:
        result = await asyncio.to_thread(bench, mute.url)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("error: the server sent no `usage`")


async def test_ctrl_c_keeps_the_finished_levels(folder):
    def reply(number):
        if number == 3:  # after the warm-up and the first level
            process.send_signal(signal.SIGINT)
        return stream(*WHOLE) if number < 3 else never()

    async with fake_server(reply) as stalling:
        with start("bench", f"--url={stalling.url}", "--concurrency=1,2", "--requests=2", "--json=out.json") as process:
            output, _ = await asyncio.to_thread(process.communicate)
    report = json.loads((folder / "out.json").read_text())
    assert (process.returncode, report["complete"], len(report["levels"])) == (130, False, 1)
    assert "stopped early" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("absent", "status", "message"),
    [(["torch", "transformers", "psutil"], 0, ""), (["aiohttp", "matplotlib"], 1, "pip install 'specfleet[bench]'")],
)
def test_it_needs_only_its_own_extra(server, absent, status, message):
    code = f"import sys; sys.modules |= dict.fromkeys({absent}); from specfleet_cli.main import app; app()"
    flags = [f"--url={server.url}", "--shape=2:2", "--concurrency=1", "--requests=1", "--html=out.html"]
    done = subprocess.run([sys.executable, "-c", code, "bench", *flags], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert message in done.stderr

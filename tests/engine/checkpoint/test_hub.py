"""Downloads with the real hub client, from a stand-in hub on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from specfleet_api.settings import EXIT_CANNOT_START, EXIT_TRY_AGAIN, StartupError
from specfleet_engine.checkpoint.hub_cache import remove_abandoned_parts
from specfleet_engine.checkpoint.hub_errors import with_retries
from tests.support.engine import build
from tests.support.hub import MODEL, TOKEN, WEIGHTS, Hub
from tests.support.server import ENV, Server
from tests.support.waiting import eventually


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny.target, tmp_path / "a model"))


FETCH = [sys.executable, "-c", f"from specfleet_engine.checkpoint.hub import fetch; print(fetch({MODEL!r}))"]
"""`fetch` runs in a new process, because the hub client reads its environment when it is imported."""


def fetch_from(hub, tmp_path, offline="0", prefix=()):
    env = ENV | hub.environment(tmp_path / "hub") | {"HF_HUB_OFFLINE": offline}
    return subprocess.check_output([*prefix, *FETCH], env=env, text=True, stderr=subprocess.PIPE).strip()


def parts(tmp_path):
    return list((tmp_path / "hub").rglob("*.incomplete"))


def wait_until_only_the_weights_are_left(hub, tmp_path):
    eventually(lambda: set(hub.sent) == set(hub.files) and len(parts(tmp_path)) == 1)


@pytest.mark.parametrize("indexed", [False, True])
def test_weights_under_another_name_are_fetched_and_read(folder, engine, tmp_path, indexed):
    name = "weights-1.safetensors" if indexed else "gptq_model-4bit-128g.safetensors"
    (folder / "model.safetensors").rename(folder / name)
    if indexed:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with Hub(folder) as hub:
        assert build(fetch_from(hub, tmp_path)).info.fingerprint == engine.info.fingerprint


def test_a_mirror_that_announces_a_commit_which_it_lacks_gives_the_model_and_so_does_the_cache(folder, tmp_path):
    with Hub(folder) as hub:
        hub.announced = "a" * 40
        hub.flowing.set()
        fetched = fetch_from(hub, tmp_path)
    hub.assert_each_file_was_sent_once()
    assert {path.name: path.read_bytes() for path in Path(fetched).iterdir()} == hub.files
    assert fetch_from(hub, tmp_path, offline="1") == fetched


@pytest.mark.parametrize("cached", ["config.json", "config.json model.safetensors", "config.json tokenizer.json"])
def test_a_part_of_the_announced_commit_in_the_cache_does_not_pass_for_the_model(folder, tmp_path, cached):
    (part := tmp_path / "hub/models--org--tiny/snapshots" / ("a" * 40)).mkdir(parents=True)
    for name in cached.split():
        (part / name).write_bytes((folder / name).read_bytes())
    with Hub(folder) as hub:
        hub.announced = part.name
        hub.flowing.set()
        assert {path.name: path.read_bytes() for path in Path(fetch_from(hub, tmp_path)).iterdir()} == hub.files


def test_a_failed_listing_is_a_failed_download_and_leaves_no_part_of_a_model(folder, tmp_path):
    with Hub(folder) as hub, pytest.raises(subprocess.CalledProcessError) as failure:
        hub.lists = False
        fetch_from(hub, tmp_path)
    assert "cannot download model" in failure.value.stderr
    assert not list((tmp_path / "hub").rglob("config.json"))


def test_a_repository_without_a_config_is_refused_for_that(folder, tmp_path):
    (folder / "config.json").unlink()
    with Hub(folder) as hub:
        hub.flowing.set()
        with pytest.raises(StartupError, match=r"has no config\.json"):
            build(fetch_from(hub, tmp_path))


def test_an_outage_is_waited_out_and_shards_beside_a_single_file_stay_on_the_hub(folder, tmp_path):
    shard = "model-00001-of-00001.safetensors"
    (folder / shard).write_bytes(b"from an earlier save")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with Hub(folder) as hub:
        hub.file_outages = [503]
        hub.flowing.set()
        fetched = Path(fetch_from(hub, tmp_path))
    assert (fetched / WEIGHTS).read_bytes() == hub.files[WEIGHTS]
    assert not hub.file_outages and shard not in hub.sent


def download_with_retries(hub, tmp_path, waits):
    def download():
        return snapshot_download(MODEL, endpoint=hub.url, token=TOKEN, cache_dir=tmp_path, allow_patterns="config.json")

    return with_retries(download, MODEL, None, sleep=waits.append)


@pytest.mark.parametrize("status", [408, 429, 500, 503])
def test_an_outage_that_ends_is_retried_with_growing_waits(folder, tmp_path, status):
    waits = []
    with Hub(folder) as hub:
        hub.outages = [status] * 3
        assert Path(download_with_retries(hub, tmp_path, waits), "config.json").exists()
    assert len(waits) == 3 and waits == sorted(waits)


@pytest.mark.parametrize(
    ("status", "exit_status"), [(503, EXIT_TRY_AGAIN), (403, EXIT_CANNOT_START), (400, EXIT_CANNOT_START)]
)
def test_the_exit_status_tells_an_outage_from_a_refusal(folder, tmp_path, status, exit_status):
    waits = []
    with Hub(folder) as hub, pytest.raises(StartupError, match="cannot download") as failure:
        hub.outages = [status] * 100
        download_with_retries(hub, tmp_path, waits)
    assert (failure.value.exit_status, bool(waits)) == (exit_status, exit_status == EXIT_TRY_AGAIN)


def test_a_hub_that_cannot_be_reached_may_come_back(folder, tmp_path):
    with Hub(folder) as hub:
        pass
    with pytest.raises(StartupError, match=r"for now: .*refused") as failure:
        download_with_retries(hub, tmp_path, [])
    assert failure.value.exit_status == EXIT_TRY_AGAIN


def test_a_live_download_keeps_its_part_file_and_a_killed_one_loses_it(folder, tmp_path):
    with Hub(folder) as hub, subprocess.Popen(FETCH, env=ENV | hub.environment(tmp_path / "hub")) as other_pod:
        try:
            wait_until_only_the_weights_are_left(hub, tmp_path)
            remove_abandoned_parts(tmp_path / "hub", sleep=lambda _: None)
            assert len(parts(tmp_path)) == 1
        finally:
            other_pod.kill()
        other_pod.wait()
        (part,) = parts(tmp_path)
        # Where locks do not reach other nodes, only its growth shows that a download is live.
        remove_abandoned_parts(tmp_path / "hub", sleep=lambda _: part.write_bytes(b"more"))
        assert part.exists()
        hub.flowing.set()
        assert Path(fetch_from(hub, tmp_path), WEIGHTS).exists()
    assert not parts(tmp_path)


@pytest.mark.full
def test_sigterm_during_a_download_leaves_no_part_file_but_those_of_other_pods(folder, tmp_path):
    with Hub(folder) as hub, Server(tmp_path, MODEL, env=hub.environment(tmp_path / "hub")) as server:
        wait_until_only_the_weights_are_left(hub, tmp_path)
        others = parts(tmp_path)[0].with_name("abc.123.incomplete")
        others.touch()
        server.process.terminate()
        assert server.process.wait() == 0
        assert parts(tmp_path) == [others]


def test_an_abrupt_exit_during_a_download_leaves_no_part_file(folder, tmp_path):
    handler = "import signal; from specfleet_gateway.server.signals import exit_now"
    handler += "; signal.signal(signal.SIGTERM, lambda *_: exit_now(0))"
    command = [*FETCH[:-1], f"{handler}; {FETCH[-1]}"]
    with Hub(folder) as hub, subprocess.Popen(command, env=ENV | hub.environment(tmp_path / "hub")) as pod:
        try:
            wait_until_only_the_weights_are_left(hub, tmp_path)
        finally:
            pod.terminate()
    assert pod.returncode == 0 and not parts(tmp_path)


def test_a_cache_that_may_not_be_written_serves_what_it_holds_and_explains_the_rest(folder, tmp_path):
    # Without this capability, root obeys the files' modes too.
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.getuid() == 0 else []
    (tmp_path / "empty/hub").mkdir(parents=True, mode=0o555)
    with Hub(folder) as hub:
        hub.flowing.set()
        with pytest.raises(subprocess.CalledProcessError) as failure:
            fetch_from(hub, tmp_path / "empty", prefix=prefix)
        assert f"user {os.getuid()} may not write to the cache {tmp_path}/empty/hub" in failure.value.stderr
        assert "ignore fsGroup, so make the volume writable" in failure.value.stderr

        cached = fetch_from(hub, tmp_path)
        subprocess.run(["chmod", "-R", "a-w", tmp_path / "hub"], check=True)
        assert fetch_from(hub, tmp_path, prefix=prefix) == cached
        hub.announced = hub.commit = "d" * 40
        assert fetch_from(hub, tmp_path, prefix=prefix) == cached

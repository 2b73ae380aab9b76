"""Downloads with the real hub client, from a stand-in hub on loopback."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from specfleet_api.settings import StartupError
from tests.support.engine import build
from tests.support.hub import MODEL, TOKEN, Hub
from tests.support.server import ENV


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny.target, tmp_path / "a model"))


def fetch_from(hub, tmp_path, offline="0"):
    """Runs `fetch` in a new process, because the hub client reads its environment when it is imported."""
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": offline, "HF_TOKEN": TOKEN, "HF_HUB_CACHE": str(tmp_path / "hub")}
    script = f"from specfleet_engine.checkpoint.hub import fetch; print(fetch({MODEL!r}))"
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=ENV | env, text=True, stderr=subprocess.PIPE).strip()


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

"""What holds for every kind of store: real servers, with a proxy before them that makes the faults."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from specfleet_store.weights.download import Download
from specfleet_store.weights.errors import FetchError, Outage
from specfleet_store.weights.transfer import Tuning
from tests.support.hub import read_files
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
SHARD = "model-00001-of-00002.safetensors"
WEIGHT_BYTES = 1_200_000
PROGRAM = """
import sys
from pathlib import Path
from specfleet_store.weights.download import Download, Tuning
try:
    Download(sys.argv[1], Path(sys.argv[2]), tuning=Tuning(200_000, ())).run()
except Exception as error:
    sys.exit(f"{type(error).__name__}: {error}")
"""
only_oci = pytest.mark.parametrize("published", ["oci"], indirect=True)


def test_pods_that_start_together_fetch_a_model_once(published, model, fetch):
    with ThreadPoolExecutor(3) as pool:
        [folder] = set(pool.map(fetch, [published.url] * 3))
    assert read_files(folder) == read_files(model)
    assert published.proxy.sent_bytes == WEIGHT_BYTES


def test_the_small_files_come_without_the_weights(published, fetch):
    folder = fetch(published.url, weights=False)
    assert (folder / "config.json").exists() and published.proxy.sent_bytes == 0
    assert fetch(published.url) == folder and (folder / SHARD).exists()


def test_a_cut_connection_is_resumed_at_the_byte(published, model, fetch):
    published.proxy.reply_bytes = 70_000
    assert read_files(fetch(published.url)) == read_files(model)
    assert published.proxy.sent_bytes == WEIGHT_BYTES


def test_a_download_that_stays_cut_is_a_passing_failure(published, model, fetch):
    published.proxy.total_bytes = 300_000
    with pytest.raises(Outage, match=r"^cannot download model \S+ for now: the connection to \S+ was cut, at byte \d"):
        fetch(published.url)
    published.proxy.release()
    assert read_files(fetch(published.url)) == read_files(model)


def test_damage_on_the_way_is_mended(published, model, fetch):
    published.proxy.damages = 1
    assert read_files(fetch(published.url)) == read_files(model)
    assert published.proxy.sent_bytes == WEIGHT_BYTES + 600_000


def test_damage_that_comes_again_is_a_lasting_failure(published, fetch):
    published.proxy.damages = 1000
    with pytest.raises(FetchError, match=r"^cannot fetch .*safetensors does not match its (digest|ETag)") as failure:
        fetch(published.url)
    assert not isinstance(failure.value, Outage)


@only_oci
def test_a_store_without_ranges_is_read_from_the_start(published, model, fetch):
    published.proxy.ignores_ranges = True
    assert read_files(fetch(published.url)) == read_files(model)


def test_a_cached_model_starts_while_its_store_is_down_but_not_when_it_refuses(published, model, fetch):
    published.proxy.status = 503
    with pytest.raises(Outage, match="answers 503"):
        fetch(published.url)
    published.proxy.status = None
    folder = fetch(published.url)
    (model / "config.json").write_text("{}")
    published.publish()
    assert fetch(published.url, weights=False) != folder  # Only the small files of the next version have come.
    published.proxy.status = 503
    assert fetch(published.url) == fetch(published.url, weights=False) == folder
    published.proxy.status = 403
    with pytest.raises(FetchError, match="403"):
        fetch(published.url)


def test_a_new_version_gets_its_own_folder_and_only_its_new_files_are_sent(published, model, fetch):
    old_files = read_files(model)
    old = fetch(published.url)
    (model / SHARD).write_bytes(old_files[SHARD][::-1])
    published.publish()
    assert read_files(fetch(published.url)) == read_files(model)
    assert read_files(old) == old_files
    assert published.proxy.sent_bytes == WEIGHT_BYTES + 600_000


def test_a_change_during_the_download_gives_no_mixed_folder(published, model, fetch):
    versions = [read_files(model)]

    def change():
        with published.proxy.lock:
            if len(versions) == 1:
                for shard in model.glob("*.safetensors"):
                    shard.write_bytes(shard.read_bytes()[::-1])
                published.publish()
                versions.append(read_files(model))

    published.proxy.on_weights = change
    files = read_files(fetch(published.url))
    assert files == versions[0 if published.url.startswith("oci") else 1]  # A tag was read once, at the start.


@only_oci
def test_a_file_that_has_gone_from_the_cache_is_fetched_again(published, model, fetch):
    (fetch(published.url) / SHARD).unlink()
    assert read_files(fetch(published.url)) == read_files(model)


@only_oci
def test_ranges_come_in_parallel_and_an_abandoned_download_leaves_nothing(published, cache):
    published.proxy.holds = True
    published.proxy.reply_bytes = 10
    download = Download(published.url, cache, tuning=Tuning(200_000, (60,)))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(download.run)
        eventually(lambda: published.proxy.held == 6)
        assert list(cache.rglob("*.part"))
        download.abandon()
        assert not list(cache.rglob("parts"))
        published.proxy.release()
        assert "stopped" in str(running.exception())


@only_oci
def test_a_download_that_is_abandoned_while_it_writes_is_no_outage(published, cache, monkeypatch):
    download = Download(published.url, cache)
    monkeypatch.setattr(os, "fsync", lambda _: download.abandon())
    with pytest.raises(FetchError, match=r"^cannot fetch .*: the download was stopped$"):
        download.run()


@only_oci
def test_the_next_process_resumes_what_a_killed_one_has_left(published, model, cache, fetch):
    published.proxy.holds = True
    published.proxy.total_bytes = 400_000
    with subprocess.Popen([sys.executable, "-c", PROGRAM, published.url, cache]) as process:
        eventually(lambda: published.proxy.held == 4 and _ranges_on_disk(cache) == 2)
        process.kill()
    published.proxy.release()
    fetch(published.url, weights=False)
    assert read_files(fetch(published.url)) == read_files(model)
    assert published.proxy.sent_bytes == WEIGHT_BYTES


def _ranges_on_disk(cache):
    journals = [path.read_bytes() for path in cache.rglob("*.ranges")]
    return sum(sum(journal) for journal in journals if len(journal) == 3)


@pytest.mark.full
@only_oci
@pytest.mark.parametrize(
    ("mount", "cause"),
    [
        ("size=1m", r"is too full: it has 1\.0 MB free, and 1\.2 MB are needed; give it a larger volume"),
        ("nr_inodes=8", r"the model cache \S+ is full; give it a larger volume"),
        ("ro", "may not write to the model cache"),
    ],
)
def test_a_full_or_read_only_volume_is_named(published, cache, mount, cause):
    cache.mkdir()
    script = f'mount -t tmpfs -o {mount} cache "$2" && "$0" -c "$3" "$1" "$2"; find "$2" -path "*/parts/*"'
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        sys.executable,
        published.url,
        cache,
        PROGRAM,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.search(f"^FetchError: cannot fetch model .*{cause}", done.stderr, re.MULTILINE), done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize(
    ("url", "revision", "cause"),
    [
        ("gs://bucket/model", None, "no other scheme works"),
        ("oci://user:secret@127.0.0.1:1/model", None, "must be s3://BUCKET/PREFIX"),
        ("s3://bucket/model", "v2", "has no revision"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, revision, cause, cache):
    with pytest.raises(FetchError, match=cause) as failure:
        Download(url, cache, revision).run()
    assert "secret" not in str(failure.value)

"""A folder and a bucket behave alike."""

import os
import random
import stat
import time

import pytest

from specfleet_store.drafts import CARD, download_learned, learned_name
from specfleet_store.store import open_store


@pytest.fixture
def store(location):
    return open_store(location)


def test_lists_what_was_written_at_any_depth(store):
    assert store.entries() == store.entries("a") == []
    for key in ("b/2", "a/deep/er/1", "ab/3", "a/0"):
        store.write(key, key.encode())
    assert [entry.key for entry in store.entries()] == ["a/0", "a/deep/er/1", "ab/3", "b/2"]
    assert [(entry.key, entry.size_bytes) for entry in store.entries("a")] == [("a/0", 3), ("a/deep/er/1", 11)]
    assert store.entries("b")[0].modified_at == pytest.approx(time.time(), abs=600)
    store.write("a/0", b"new")
    assert store.read("a/0") == b"new"


def test_a_large_file_comes_back_whole(store, tmp_path):
    data = random.Random(0).randbytes(9 << 20)  # boto3 sends over 8 MiB in parts
    (tmp_path / "sent").write_bytes(data)
    store.upload(tmp_path / "sent", "drafts/weights")
    store.download("drafts/weights", tmp_path / "received")
    assert (tmp_path / "received").read_bytes() == data
    assert [entry.key for entry in store.entries()] == ["drafts/weights"]


def test_a_missing_key_is_not_found_and_may_be_deleted(store, tmp_path):
    store.write("a/kept", b"1")
    store.write("a/b/gone", b"2")
    store.delete(["a/never", "a/b/gone"])
    assert [entry.key for entry in store.entries()] == ["a/kept"]
    with pytest.raises(FileNotFoundError):
        store.read("a/b/gone")
    with pytest.raises(FileNotFoundError):
        store.download("a/b/gone", tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_a_learned_draft_is_copied_only_once_it_has_its_card(store, tmp_path):
    name = learned_name("0123456789abcdef", 1)
    for file in ("config.json", "model.safetensors", "model.safetensors.0a1b2c3d.part", "code.py", "state/step.json"):
        store.write(f"drafts/{name}/{file}", file.encode())
    store.write(f"drafts/{name}0/{CARD}", b"version 10")
    copy = tmp_path / "copy"
    copy.mkdir()
    with pytest.raises(FileNotFoundError, match="no learned draft"):
        download_learned(store, name, copy)
    store.write(f"drafts/{name}/{CARD}", CARD.encode())
    download_learned(store, name, copy)
    copied = {path.name: path.read_text() for path in copy.iterdir()}
    assert copied == {file: file for file in ("config.json", "model.safetensors", CARD)}
    with pytest.raises(FileNotFoundError, match="not the name"):
        download_learned(store, f"../drafts/{name}", copy)


@pytest.mark.parametrize("umask", [0o000, 0o022, 0o077])
def test_the_group_may_write_and_delete_in_a_folder_and_others_may_not_look(tmp_path, umask):
    (tmp_path / "weights").touch(mode=0o644)
    volume = tmp_path / "volume"
    volume.mkdir()
    volume.chmod(0o755)
    store = open_store(str(volume / "target"))
    previous = os.umask(umask)
    try:
        store.write("samples/a", b"")
        store.upload(tmp_path / "weights", "drafts/lineage/v1/weights")
    finally:
        os.umask(previous)
    assert {stat.filemode(path.stat().st_mode) for path in volume.rglob("*")} == {"drwxrws---", "-rw-rw----"}
    assert stat.filemode(volume.stat().st_mode) == "drwxr-xr-x"


def test_a_folder_keeps_no_part_of_a_failed_write_and_no_emptied_version(tmp_path):
    store = open_store(str(tmp_path))
    store.write("drafts/lineage/v1/weights", b"old")
    with pytest.raises(FileNotFoundError):
        store.upload(tmp_path / "missing", "drafts/lineage/v1/weights")
    assert [store.read(entry.key) for entry in store.entries()] == [b"old"]
    store.delete(["drafts/lineage/v1/weights"])
    assert list(tmp_path.rglob("*")) == [tmp_path / "drafts"]


@pytest.mark.slow
def test_a_missing_bucket_or_a_wrong_key_is_an_error_and_not_an_empty_store(s3_url, monkeypatch):
    with pytest.raises(OSError, match=r"s3://no-such-bucket/.*NoSuchBucket"):
        open_store("s3://no-such-bucket").entries()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(OSError, match="SignatureDoesNotMatch"):
        open_store(s3_url).entries()


@pytest.mark.slow
def test_keys_from_files_with_a_bom_and_a_last_newline_work(s3_url, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"):
        monkeypatch.setenv(name, f"\ufeff{os.environ[name]}\r\n")
    store = open_store(s3_url)
    store.write("a", b"1")
    assert store.read("a") == b"1"

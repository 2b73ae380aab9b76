"""A folder and a bucket behave alike."""

import random
import time

import pytest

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

"""`specfleet sync-store`, on a folder."""

import json
import time

import pytest
from typer.testing import CliRunner

from specfleet_cli.main import app
from specfleet_store.drafts import CARD
from specfleet_store.recorder import Recorder
from specfleet_store.samples import Origin, Sample, sample_files, write_samples
from specfleet_store.store import open_store

TARGET, OLD_TARGET, LINEAGE, OLD_LINEAGE = (digit * 16 for digit in "1234")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "store"


def sync(root, *flags, discard=0):
    report = root.with_name("report")
    fixed = [f"--target={TARGET}", f"--lineage={LINEAGE}", f"--discard={discard}", "--retention=1h", "--max-size=1Gi"]
    result = CliRunner().invoke(app, ["sync-store", str(root), *fixed, f"--report={report}", *flags])
    return json.loads(report.read_text()) if result.exit_code == 0 else result.output


def add_versions(root, *folders, target=TARGET, lineage=LINEAGE, files=("model.safetensors", CARD)):
    for folder in folders:
        for name in files:
            open_store(str(root)).write(f"{target}/drafts/{lineage}/{folder}/{name}", b"{}")


def add_sample(root, age_s, target=TARGET):
    store = open_store(str(root / target))
    write_samples(store, Origin("org/big", {}), [Sample([1], [2, 3, 4])], time.time() - age_s)
    return store


def folders(root, lineage=LINEAGE):
    return sorted(path.name for path in root.glob(f"*/drafts/{lineage}/v*"))


def test_the_promoted_version_is_found_again_and_old_ones_go(root):
    assert sync(root) == {"promoted": 0, "versions": [], "new_tokens": 0}
    add_versions(root, *(f"v{number}" for number in range(1, 8)))
    add_versions(root, "v7.partial", "v8.partial", files=["optimizer.safetensors"])
    sync(root, "--promoted=2", "--keep=3")
    assert folders(root) == ["v2", "v3", "v5", "v6", "v7", "v8.partial"]
    assert sync(root) == {"promoted": 2, "versions": [2, 5, 6, 7], "new_tokens": 0}


def test_samples_expire_and_only_those_since_the_last_version_are_new(root):
    add_versions(root, "v1")
    for age_s in (7200, 600, -5):
        store = add_sample(root, age_s)
    old = add_sample(root, 0, OLD_TARGET)
    assert sync(root)["new_tokens"] == 3
    assert (len(sample_files(store)), sample_files(old)) == (2, [])


def test_an_earlier_lineage_keeps_only_its_promoted_version(root):
    add_versions(root, "v1", "v2", "v3", lineage=OLD_LINEAGE)
    (root / TARGET / "drafts" / OLD_LINEAGE / "promoted").write_bytes(b"\xef\xbb\xbf2\r\n")
    assert sync(root)["versions"] == [] and folders(root, OLD_LINEAGE) == ["v2"]


def test_discard_deletes_all_that_was_learnt_once_and_nothing_else(root):
    add_versions(root, "v1")
    store = add_sample(root, 0)
    sync(root, "--promoted=1")
    (root / "notes.txt").write_text("mine")
    assert sync(root, discard=1) == {"promoted": 0, "versions": [], "new_tokens": 0}
    assert sorted(path.name for path in root.rglob("*") if path.is_file()) == ["discard", "discard", "notes.txt"]
    add_sample(root, 0)
    assert sync(root, discard=1)["new_tokens"] == 3 and sample_files(store)


def test_discard_reaches_the_samples_that_still_wait_in_an_engine(root):
    sync(root)
    recorder = Recorder(str(root / TARGET), Origin("org/big", {}), ratio=1, retention_s=3600, max_bytes=1 << 30)
    recorder.flush()
    recorder.add(Sample([1], [2, 3, 4]))
    sync(root, discard=1)
    recorder.flush()
    recorder.add(Sample([1], [5, 6]))
    recorder.flush()
    assert sync(root, discard=1)["new_tokens"] == 2


def test_a_damaged_marker_deletes_nothing(root):
    add_versions(root, "v1")
    (root / "discard").write_text("seven")
    assert "discard must hold a number" in sync(root) and folders(root) == ["v1"]

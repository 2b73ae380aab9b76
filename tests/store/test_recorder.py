"""A recorder keeps a store within its limits, and a store that fails loses samples and nothing else."""

import json
import random
import time

import pytest

from specfleet_store.recorder import Recorder
from specfleet_store.samples import Origin, Sample, sample_files
from specfleet_store.store import open_store
from tests.support.waiting import eventually

ORIGIN = Origin("target", {"7": "seven"})
SAMPLE = Sample([1, 2, 3], [4, 5])
HOUR_S = 3600


class Clock:
    def __init__(self):
        self.now = time.time()

    def __call__(self):
        return self.now


def recorder_of(location, **options):
    return Recorder(location, ORIGIN, **{"ratio": 1, "retention_s": 10 * HOUR_S, "max_bytes": 1 << 30} | options)


def write(recorder, sample=SAMPLE):
    recorder.add(sample)
    recorder.flush()


def test_closing_writes_what_waits_as_json_lines(location):
    recorder = recorder_of(location)
    recorder.add(Sample([1, 2, 3], [4, 5], 0.5, seed=9))
    recorder.add(Sample((6,), (7, 8), top_ids=[[], [8, 9]], top_logprobs=[[], [-0.1, -2.5]]))
    recorder.start()
    recorder.close(timeout_s=240)
    store = open_store(location)
    [file] = sample_files(store)
    defaults = {"choice": 0, "top_p": 1, "top_k": 0}
    assert list(map(json.loads, store.read(file.key).splitlines())) == [
        {"format": 1, "target": "target", "pieces": {"7": "seven"}},
        {"prompt": [1, 2, 3], "reply": [4, 5], "temperature": 0.5, "top_ids": None, "top_logprobs": None, "seed": 9}
        | defaults,
        {"prompt": [6], "reply": [7, 8], "temperature": 0, "top_ids": [[], [8, 9]], "seed": None}
        | {"top_logprobs": [[], [-0.1, -2.5]], **defaults},
    ]
    assert (file.reply_tokens, recorder.captured_tokens, recorder.lost_tokens, recorder.error) == (4, 4, 0, "")


def test_the_ratio_is_the_share_that_is_drawn(tmp_path):
    for ratio, low, high in ((0, 0, 0), (0.1, 800, 1200), (1, 10_000, 10_000)):
        recorder = recorder_of(str(tmp_path), ratio=ratio)
        assert low <= sum(recorder.draw() for _ in range(10_000)) <= high


def test_an_idle_recorder_deletes_expired_samples_and_abandoned_parts_and_nothing_else(location):
    clock = Clock()
    store = open_store(location)
    recorder = recorder_of(location, clock=clock)
    write(recorder)
    [old] = sample_files(store)
    store.write(f"{old.key}.0a1b2c3d.part", b"half")
    assert [file.complete for file in sample_files(store)] == [True, False]
    others = ["drafts/lineage/v1/config.json", "samples/notes.jsonl"]
    for key in others:
        store.write(key, b"{}")
    clock.now += 9 * HOUR_S
    write(recorder)
    *expiring, new = sample_files(store)
    assert len(expiring) == 2
    clock.now += 2 * HOUR_S
    recorder.flush()
    assert {entry.key for entry in store.entries()} == {new.key, *others}


def test_several_writers_keep_the_newest_samples_within_the_size(location):
    max_bytes = 100_000
    clock = Clock()
    store = open_store(location)
    writers = [recorder_of(location, max_bytes=max_bytes, clock=clock) for _ in range(4)]
    choose = random.Random(0).choice
    for number in range(1, 81):  # three times the size in all, and too soon for the periodic pruning
        clock.now += 0.1
        write(choose(writers), Sample([10] * (1000 - number), [10] * number))
        files = sample_files(store)
        assert sum(file.size_bytes for file in files) <= max_bytes
    assert [file.reply_tokens for file in files] == list(range(81 - len(files), 81))
    assert sum(file.size_bytes for file in files) > 0.8 * max_bytes


def test_a_store_that_fails_is_logged_once_and_used_again_when_it_works(tmp_path, caplog):
    blocker = tmp_path / "volume"
    blocker.touch()
    recorder = recorder_of(str(blocker / "store"))
    write(recorder)
    first_error = recorder.error
    write(recorder)
    assert "Not a directory" in first_error
    logged = [record for record in caplog.records if record.name != "asyncio"]
    assert (recorder.error, recorder.lost_tokens, len(logged)) == (first_error, 4, 1)
    blocker.unlink()
    recorder.flush()
    assert recorder.error == first_error, "only a write shows that it works"
    write(recorder)
    assert (recorder.error, recorder.captured_tokens, recorder.lost_tokens) == ("", 2, 4)


def test_an_error_that_lost_nothing_ends_without_a_write(tmp_path):
    blocker = tmp_path / "volume"
    blocker.touch()
    recorder = recorder_of(str(blocker / "store"))
    recorder.flush()
    assert recorder.error
    blocker.unlink()
    recorder.flush()
    assert not recorder.error


def test_a_sample_that_cannot_be_written_is_lost_and_not_quoted(tmp_path, caplog):
    recorder = recorder_of(str(tmp_path))
    write(recorder, Sample([1], [b"s3cret"]))
    assert (recorder.error, recorder.lost_tokens) == ("TypeError", 1)
    assert "s3cret" not in caplog.text + repr(Sample([1], ["s3cret"]))


@pytest.mark.slow
def test_a_store_that_hangs_blocks_no_caller_and_fills_only_a_bounded_buffer(s3_server, s3_url):
    clock = Clock()
    recorder = recorder_of(s3_url, clock=clock)
    large = Sample([1] * 300_000, [2] * 10)

    def says_that_it_hangs():
        clock.now += 100
        return "has not answered" in recorder.error

    with s3_server.frozen():
        recorder.start()
        eventually(says_that_it_hangs)
        for _ in range(5):
            recorder.add(large)
        recorder.close(timeout_s=0.01)
        assert (recorder.captured_tokens, recorder.lost_tokens) == (0, 20)
    recorder.close(timeout_s=240)
    assert (recorder.captured_tokens, recorder.error) == (30, "")

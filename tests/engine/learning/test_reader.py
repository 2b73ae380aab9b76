"""A file of samples is read as it was written, and whatever is wrong with it costs only the lines at fault."""

import json
import math

import pytest

from specfleet_engine.learning.reader import read_samples
from specfleet_store.samples import Origin, Sample

HEADER = {"format": 1, "target": "org/target", "pieces": {"7": "Ġthe"}}
SOUND = {"prompt": [1, 2], "reply": [3, 4], "temperature": 0.5, "top_ids": [[3, 9], []]}
SOUND |= {"top_logprobs": [[-0.1, -math.inf], []]}
TEXT_ONLY = {"prompt": [1], "reply": [9]}
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in (HEADER, SOUND, TEXT_ONLY))
EXPECTED = (Origin("org/target", {"7": "Ġthe"}), [Sample(**SOUND), Sample(**TEXT_ONLY)])


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        ("\n" + CLEAN.replace("\n", "\n \n")).encode(),
        CLEAN.rstrip().encode(),
    ],
    ids=["clean", "bom", "utf-16", "crlf", "blank lines", "no last newline"],
)
def test_a_file_that_an_editor_has_saved_reads_like_a_clean_one(data):
    assert read_samples(data, vocabulary=10) == (*EXPECTED, 0)


@pytest.mark.parametrize(
    "fault",
    [
        b'{"prompt": [1, 2], "reply": [3',
        b"\xff\x00\xfe",
        b"[1, 2]",
        pytest.param(b"[" * 100_000, id="nested"),
        {"prompt": []},
        {"prompt": "text"},
        {"reply": [3, 10]},
        {"reply": [3, -1]},
        {"reply": [3, True]},
        {"reply": [3, 4.5]},
        {"temperature": math.nan},
        {"temperature": -1},
        {"temperature": None},
        {"seed": 2**63},
        {"seed": "7"},
        {"choice": 0.5},
        {"top_p": 2},
        {"top_k": None},
        {"top_ids": None},
        {"top_ids": [[3, 9]]},
        {"top_ids": [[3], []]},
        {"top_ids": [[3, 3], []]},
        {"top_ids": [[3, 10], []]},
        {"top_ids": [3, 4]},
        {"top_logprobs": [[-0.1, math.nan], []]},
        {"top_logprobs": [[2.0, -1], []]},
        {"top_logprobs": [[-0.1, "-1"], []]},
    ],
    ids=str,
)
def test_a_corrupt_line_is_skipped_and_counted(fault):
    header, rest = CLEAN.encode().split(b"\n", 1)
    line = fault if isinstance(fault, bytes) else json.dumps(SOUND | fault).encode()
    assert read_samples(b"\n".join([header, line, rest]), vocabulary=10) == (*EXPECTED, 1)


@pytest.mark.parametrize(
    "header", [SOUND, HEADER | {"format": 2}, HEADER | {"pieces": {"x": "a"}}, HEADER | {"pieces": {}}, None], ids=str
)
def test_a_file_without_a_known_origin_is_corrupt_as_a_whole(header):
    assert read_samples(f"{json.dumps(header)}\n{json.dumps(SOUND)}".encode(), vocabulary=10) is None

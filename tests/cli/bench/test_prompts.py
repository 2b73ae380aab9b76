import codecs
import json

import pytest

from specfleet_api.generation import Message
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.prompts import Prompt, read_prompts
from specfleet_cli.bench.workload import PromptSet, SyntheticShape

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Why?"}]},
    {"role": "assistant", "content": "Because."},
]
RECORDS = [{"prompt": "Café\u2028au lait", "group": "food"}, {"turns": ["One", "Two"]}, {"messages": CHAT}]
SHAREGPT = [
    {"conversations": [{"from": "gpt", "value": "Hello"}, {"from": "Human ", "value": "Où?"}, {"from": "x"}]},
    {"conversations": []},
]
FORMATS = {
    "lines": (
        "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
        [
            Prompt("Café\u2028au lait", "food"),
            Prompt("One"),
            Prompt((Message("system", "Be brief."), Message("user", "Why?"))),
        ],
    ),
    "sharegpt": (json.dumps(SHAREGPT, indent=1, ensure_ascii=False), [Prompt("Où?")]),
    "plain": ("[INST] Café\u2028noir\n{name} is 42\n", [Prompt("[INST] Café\u2028noir"), Prompt("{name} is 42")]),
}
SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32-be": lambda text: codecs.BOM_UTF32_BE + text.encode("utf-32-be"),
    "joined": lambda text: b"\n".join(line.encode("utf-8-sig") for line in text.split("\n")),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", FORMATS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form, saved):
    text, expected = FORMATS[form]
    (tmp_path / "prompts").write_bytes(SAVED[saved](text))
    assert read_prompts(tmp_path / "prompts") == expected


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "a"', "broken"),
        (b'{"prompt": "a', "broken"),
        (b"plain words", "broken"),
        (b'{"text": "a"}', r'keys \["text"\]'),
        (b'{"prompt": " "}', "not empty"),
        (b'{"prompt": null}', "is null"),
        (b'{"conversations": [{"from": "humna", "value": "a"}]}', 'role "humna"'),
        (b'{"prompt": 7}', "not 7"),
        (b'{"turns": []}', "list of strings"),
        (b'{"messages": [{"role": "user"}]}', '"role" and "content"'),
        (b'{"messages": [{"role": "system", "content": "a"}]}', "no message from the user"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "must be text"),
        (b'["a", "b"]', "whole file"),
        (b"7", "an object or a string"),
        (b'{"prompt": "caf\xe9"}', "save the file as UTF-8"),
        (b'{"prompt": "a\0"}', "save the file as UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, problem):
    (tmp_path / "p.jsonl").write_bytes(b'{"prompt": "a"}\r\n\r\n%b\r\n{"prompt": "b"}' % line)
    with pytest.raises(BenchError, match=f"p.jsonl, line 3: .*{problem}"):
        read_prompts(tmp_path / "p.jsonl")


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"\n \n", "holds no prompts"),
        (b'["a", {}]', "item 2"),
        ("text".encode("utf-16-le"), "not UTF-8"),
        ("一二三".encode("utf-16-le"), "not UTF-8"),
        (codecs.BOM_UTF8 + b"a\nb\ncaf\xe9\n", "p.txt, line 3: this is not UTF-8"),
        ("a\r\nb".encode("utf-16")[:-1], "p.txt, line 2: this is not UTF-16"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, data, problem):
    (tmp_path / "p.txt").write_bytes(data)
    with pytest.raises(BenchError, match=problem):
        read_prompts(tmp_path / "p.txt")


def test_a_set_is_shuffled_by_the_seed_and_goes_round():
    built_in = PromptSet.read(None, seed=0)
    count = len(built_in.prompts)
    assert len(set(built_in.take(count))) == count
    assert built_in.take(2 * count) == built_in.take(count) * 2
    assert built_in.take(8) == PromptSet.read(None, seed=0).take(8) != PromptSet.read(None, seed=1).take(8)


@pytest.mark.parametrize(("name", "words", "output"), [("short", range(8, 65), 128), ("LONG", [512], 256)])
def test_a_shape_makes_new_prompts_of_its_lengths(name, words, output):
    shape = SyntheticShape.parse(name, seed=0)
    prompts = shape.take(300) + shape.take(300)
    assert {len(prompt.content.split()) for prompt in prompts} == set(words)
    assert (len(set(prompts)), shape.output_tokens) == (600, output)

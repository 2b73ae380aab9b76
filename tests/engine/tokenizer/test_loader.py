"""Tokenizers whose files disagree with each other, or with their model."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoTokenizer

from specfleet_api.generation import Chat, Message
from specfleet_engine.loader.source import open_source
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from tests.support.tiny_models import VOCAB

TEXT = "Grüße, two  spaces\n and a line"


@pytest.mark.parametrize("extra", [{}, {"auto_map": {"AutoTokenizer": ["custom.T", "custom.T"]}}])
def test_a_byte_level_tokenizer_that_is_called_llamas_keeps_its_spaces(tiny, tmp_path, extra):
    folder = shutil.copytree(tiny.target, tmp_path / "model")
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"} | extra))
    tokenizer = Tokenizer(folder)
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    assert list(tokenizer.encode(TEXT)) == expected
    assert tokenizer.decode(expected) == TEXT
    assert f"\n{TEXT}<|end|>" in tokenizer.decode(tokenizer.encode(Chat((Message("user", TEXT),))))


def test_gemmas_image_token_has_no_embedding_and_is_plain_text(tiny, tmp_path):
    folder = shutil.copytree(tiny.target, tmp_path / "model")
    saved = AutoTokenizer.from_pretrained(folder, extra_special_tokens={"image_token": "<image_soft_token>"})
    saved.save_pretrained(folder)
    assert saved.encode("<image_soft_token>") == [VOCAB]
    tokenizer = open_source(str(folder), None).tokenizer
    assert tokenizer.size == VOCAB
    assert tokenizer.encode("a<image_soft_token>") == Tokenizer(Path(tiny.target)).encode("a<image_soft_token>")

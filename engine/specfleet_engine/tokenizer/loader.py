"""Loads a model's tokenizer and chat templates, or says which file is at fault."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.gguf_file import GgufFile
from specfleet_engine.checkpoint.hub import TOKENIZER_FILES, is_gguf, read_json
from specfleet_engine.checkpoint.lfs_pointers import check_not_pointer
from specfleet_engine.tokenizer.gguf import gguf_tokenizer

_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_IMAGE_TOKEN = "<image_soft_token>"
"""Gemma 3's stand-in for a part of an image. It has the last id, for which the smaller models have no embedding."""


def load_tokenizer(folder: Path) -> Any:
    """Returns a tokenizer of transformers for a model's folder or GGUF file."""
    if not is_gguf(folder):
        return _from_folder(folder)
    return gguf_tokenizer(GgufFile(folder).metadata)


def text_only(tokenizer: Tokenizer) -> Tokenizer:
    """Drops Gemma 3's image token, so that it is plain text in a prompt and all sizes of the model share their ids."""
    last = tokenizer.get_vocab_size() - 1
    if tokenizer.token_to_id(_IMAGE_TOKEN) != last:
        return tokenizer
    fields = json.loads(tokenizer.to_str())
    fields["added_tokens"] = [token for token in fields["added_tokens"] if token["id"] != last]
    return Tokenizer.from_str(json.dumps(fields))


def _from_folder(folder: Path) -> Any:
    """Loads from copies of the files, because transformers reads only UTF-8 without a BOM.

    The copies include no Python file, so no code from the model's repository can run.
    """
    paths = [folder / name for name in TOKENIZER_FILES]
    has_json = (folder / "tokenizer.json").exists()
    for path in paths:
        if not (has_json and path.name == "tokenizer.model"):  # tokenizer.json is read in its place.
            check_not_pointer(path)
    vocabulary = folder / ("tokenizer.json" if has_json else "tokenizer.model")
    if not vocabulary.exists():
        raise StartupError(f"{folder} has no tokenizer; it needs tokenizer.json or tokenizer.model")
    paths = [path for path in paths if path.exists()]
    with TemporaryDirectory() as copies:
        for path in paths:
            copy = copies / path.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(_read_as_utf8(path))
        try:
            tokenizer = _from_copies(Path(copies))
        except Exception as error:
            # The errors of transformers name no file, so each is read by itself to find the one at fault.
            for path in paths:
                if path.suffix == ".json":
                    read_json(path)
            _check_vocabulary(Path(copies, vocabulary.name), vocabulary)
            cause = _cause(error).replace(copies, str(folder))
            names = " or ".join(path.name for path in paths if path.suffix == ".json")
            raise StartupError(f"cannot load the tokenizer in {folder}; check {names}: {cause}") from error
    _check_templates(tokenizer, folder)
    return tokenizer


def _from_copies(folder: Path) -> Any:
    """Loads the class that the files name, unless it would replace the rules of a byte-level tokenizer.json.

    `LlamaTokenizer` puts SentencePiece's rules in their place, under which such a vocabulary loses every space.
    """
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    path = folder / "tokenizer.json"
    if not path.exists() or _is_byte_level(tokenizer.backend_tokenizer):
        return tokenizer
    if _is_byte_level(Tokenizer.from_file(str(path))):
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    return "ByteLevel" in f"{tokenizer.pre_tokenizer} {tokenizer.decoder}"


def _read_as_utf8(path: Path) -> bytes:
    """Reads a text file in any encoding that JSON allows. The binary tokenizer.model stays as it is."""
    try:
        data = path.read_bytes()
        return data if path.suffix == ".model" else data.decode(json.detect_encoding(data)).encode()
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def _check_vocabulary(copy: Path, path: Path) -> None:
    try:
        if path.suffix == ".json":
            Tokenizer.from_file(str(copy))
        else:
            from sentencepiece import SentencePieceProcessor  # Only a tokenizer.model needs this package.

            SentencePieceProcessor(str(copy))
    except Exception as error:
        cause = _cause(error).replace(str(copy), path.name)
        raise StartupError(f"{path} is not a usable tokenizer: {cause}") from error


def _check_templates(tokenizer: Any, folder: Path) -> None:
    """Refuses a chat template that does not parse or never uses the messages.

    Plain text is valid Jinja, so a saved error page would otherwise become the prompt of every chat.
    """
    given = tokenizer.chat_template
    templates = given if isinstance(given, dict) else {"default": given}
    for name, file in _TEMPLATE_FILES.items():
        text = templates.get(name)
        if not text:  # A model may have no template.
            continue
        path = folder / (file if (folder / file).exists() else "tokenizer_config.json")
        if not isinstance(text, str) or "messages" not in text:
            raise StartupError(f"the chat template in {path} is broken: it never uses the messages: {text!r:.80}")
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "a"}], chat_template=text, tokenize=False)
        except TemplateSyntaxError as error:
            raise StartupError(f"the chat template in {path} is broken: line {error.lineno}: {error}") from error
        except Exception:  # A sound template may refuse this particular conversation.
            continue


def _cause(error: Exception) -> str:
    return f"the field {error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())

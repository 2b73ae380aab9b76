"""Loads a model's tokenizer and chat templates, or says which file is at fault."""

from json import detect_encoding
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.gguf_file import GgufFile
from specfleet_engine.checkpoint.hub import TOKENIZER_FILES, is_gguf, read_json
from specfleet_engine.checkpoint.lfs_pointers import refuse_stand_in
from specfleet_engine.tokenizer.gguf import gguf_tokenizer

_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def load_tokenizer(folder: Path) -> Any:
    """`folder` is what `fetch` gives."""
    if not is_gguf(folder):
        return _from_folder(folder)
    return gguf_tokenizer(GgufFile(folder).metadata)


def _from_folder(folder: Path) -> Any:
    """transformers takes only bare UTF-8, so it is given clean copies of the files, and no code to run."""
    paths = [folder / name for name in TOKENIZER_FILES]
    vocabulary = folder / "tokenizer.json"
    for path in paths:
        if path.suffix != ".model" or not vocabulary.exists():  # tokenizer.json is read in its place
            refuse_stand_in(path)
    if not vocabulary.exists() and not (vocabulary := folder / "tokenizer.model").exists():
        raise StartupError(f"{folder} has no tokenizer; it needs tokenizer.json or tokenizer.model")
    paths = [path for path in paths if path.exists()]
    with TemporaryDirectory() as clean:
        for path in paths:
            (twin := clean / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            twin.write_bytes(_read_clean(path))
        try:
            tokenizer = AutoTokenizer.from_pretrained(clean, trust_remote_code=False)
        except Exception as error:  # its errors name no file
            for path in paths:
                if path.suffix == ".json":
                    read_json(path)
            _check_vocabulary(Path(clean, vocabulary.name), vocabulary)
            cause = _cause(error).replace(clean, str(folder))
            names = " or ".join(path.name for path in paths if path.suffix == ".json")
            raise StartupError(f"cannot load the tokenizer in {folder}; check {names}: {cause}") from error
    _check_templates(tokenizer, folder)
    return tokenizer


def _read_clean(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        return data if path.suffix == ".model" else data.decode(detect_encoding(data)).encode()
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def _check_vocabulary(twin: Path, path: Path) -> None:
    try:
        if path.suffix == ".json":
            Tokenizer.from_file(str(twin))
        else:
            from sentencepiece import SentencePieceProcessor  # Only a tokenizer.model needs this package.

            SentencePieceProcessor(str(twin))
    except Exception as error:
        cause = _cause(error).replace(str(twin), path.name)
        raise StartupError(f"{path} is not a usable tokenizer: {cause}") from error


def _check_templates(tokenizer: Any, folder: Path) -> None:
    """Any text is valid Jinja, so a saved error page would otherwise become the prompt of every chat."""
    given = tokenizer.chat_template
    templates = given if isinstance(given, dict) else {"default": given}
    for name, file in _TEMPLATES.items():
        if not (text := templates.get(name)):  # a model may have no template
            continue
        path = folder / (file if (folder / file).exists() else "tokenizer_config.json")
        if not isinstance(text, str) or "messages" not in text:
            raise StartupError(f"the chat template in {path} is broken: it never uses the messages: {text!r:.80}")
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "a"}], chat_template=text, tokenize=False)
        except TemplateSyntaxError as error:
            raise StartupError(f"the chat template in {path} is broken: line {error.lineno}: {error}") from error
        except Exception:  # it may want other messages
            continue


def _cause(error: Exception) -> str:
    return f"the field {error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())

"""Models that are derived from a checkpoint and cached: its GGUF files, and a draft with random weights."""

import hashlib
import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.compare import install
from specfleet_api.settings import Quantization
from specfleet_cli.third_party import cache
from specfleet_engine.checkpoint.hub import TOKENIZER_FILES

GGUF_TYPES = {Quantization.INT8: "q8_0", Quantization.INT4: "q4_0"}


def gguf(model: Path, kind: str) -> Path:
    """Returns the model as a GGUF file of this type, converting it on first use."""
    source = install.llama_cpp_source()

    def make(folder: Path) -> None:
        if kind == "q4_0":  # the converter does not write it
            cache.run(install.llama_program("quantize"), gguf(model, "bf16"), folder / "model.gguf", kind)
            return
        flags = ["--outtype", kind, "--outfile", str(folder / "model.gguf"), "--model-name", "model"]
        cache.run(sys.executable, source / "convert_hf_to_gguf.py", model, *flags, PYTHONPATH=str(source / "python"))

    return cache.once(f"models/{_key(model)}-{kind}", make) / "model.gguf"


def random_draft(like: Path) -> Path:
    """Returns a checkpoint with the shape and tokenizer of `like`, whose guesses are almost never accepted."""

    def make(folder: Path) -> None:
        torch.manual_seed(0)
        # With tied embeddings, random weights repeat the last token, which is sometimes a good guess.
        config = AutoConfig.from_pretrained(like, tie_word_embeddings=False)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for name in TOKENIZER_FILES:
            if name != "config.json" and (like / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(like / name, folder / name)

    return cache.once(f"models/{_key(like)}-random", make)


def _key(model: Path) -> str:
    """Returns a cache key that changes when the model's weight files do."""
    files = [(path.resolve(), path.stat().st_mtime_ns) for path in sorted(model.glob("*.safetensors"))]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:12]

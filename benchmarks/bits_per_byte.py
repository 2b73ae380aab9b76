"""The check's scores of sound, rounded and ruined models, from which a rollout's margin is chosen.

python -m benchmarks.bits_per_byte
"""

import argparse
import gc
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.core.target_score import bits_per_byte
from specfleet_engine.llm import LLM

SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct"
MODELS = [*map(SMOLLM2.format, ("1.7B", "360M", "135M")), "allenai/OLMo-2-0425-1B-Instruct"]
FORMATS: dict[str, dict[str, str]] = {
    "as published": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8 KV": {"kv_dtype": "fp8"},
}

Tensors = dict[str, torch.Tensor]


def matrices(tensors: Tensors, part: str) -> list[str]:
    return sorted(name for name, tensor in tensors.items() if part in name and tensor.dim() == 2)


def edit(part: str, change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Tensors], Tensors]:
    """Changes each matrix whose name holds `part`."""
    return lambda tensors: tensors | {name: change(tensors[name]) for name in matrices(tensors, part)}


def noise(share: float) -> Callable[[Tensors], Tensors]:
    return edit("layers", lambda matrix: matrix + share * matrix.float().std() * torch.randn_like(matrix))


def shuffle_layers(tensors: Tensors) -> Tensors:
    layers = 1 + max(int(name.split(".")[2]) for name in matrices(tensors, "layers"))
    order = torch.randperm(layers).tolist()

    def moved(name: str) -> str:
        words = name.split(".")
        return ".".join([*words[:2], str(order[int(words[2])]), *words[3:]]) if "layers" in name else name

    return {moved(name): tensor for name, tensor in tensors.items()}


DAMAGE: dict[str, Callable[[Tensors], Tensors]] = {
    "One middle layer zeroed": edit("layers.15.", torch.zeros_like),
    "Layers 1 and 10 to 19 zeroed": edit("layers.1", torch.zeros_like),
    "The first layer zeroed": edit("layers.0.", torch.zeros_like),
    "Layers shuffled": shuffle_layers,
    "Noise of 10% of each matrix's deviation": noise(0.1),
    "Noise of 30%": noise(0.3),
    "Noise of 50%": noise(0.5),
    "Every layer's matrices doubled": edit("layers", lambda matrix: 2 * matrix),
    "Every layer's matrices halved": edit("layers", lambda matrix: matrix / 2),
    "Keys' rows in another order": edit("k_proj", lambda matrix: matrix.flip(0)),
    "A matrix that overflows": edit("layers.15.mlp.down_proj", lambda matrix: 1e38 * matrix.sign()),
}


def score(model: str | Path, **settings: str) -> float | None:
    gc.collect()
    return bits_per_byte(LLM(model, device="cpu", kv_size="256Mi", max_model_len=512, **settings).engine)


def print_sound(models: list[str]) -> None:
    print(f"| Model | {' | '.join(FORMATS)} |\n|---|{'---|' * len(FORMATS)}")
    for model in models:
        print(f"| {model} | {' | '.join(f'{score(model, **each):.2f}' for each in FORMATS.values())} |", flush=True)


def print_ruined(model: str) -> None:
    print(f"\n| {model} with | Bits per byte |\n|---|---|")
    source = fetch(model)
    tensors = load_file(source / "model.safetensors")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in source.glob("*.json"):
            shutil.copy(file, folder)
        for label, damage in DAMAGE.items():
            torch.manual_seed(0)
            save_file(damage(tensors), folder / "model.safetensors")
            print(f"| {label} | {score(folder):.2f} |", flush=True)
        save_file(tensors, folder / "model.safetensors")
        write_other_tokenizer(folder)
        print(f"| Another tokenizer's ids | {score(folder):.2f} |")


def write_other_tokenizer(folder: Path) -> None:
    """Gives each ordinary token its neighbour's id, as a tokenizer with one more special token would."""
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    ordinary = sorted(vocabulary.keys() - special, key=vocabulary.get)
    ids = [vocabulary[token] for token in ordinary]
    vocabulary.update(zip(ordinary, [*ids[1:], ids[0]], strict=True))
    path.write_text(json.dumps(tokenizer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--ruin", default=SMOLLM2.format("360M"), help="a Llama of 20 layers or more, in one file")
    args = parser.parse_args()
    if args.models:
        print_sound(args.models)
    if args.ruin:
        print_ruined(args.ruin)


if __name__ == "__main__":
    main()

"""Checkpoints built from the matrices that the formats' libraries wrote, and their dequantised copies."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from specfleet_engine.checkpoint.weights import Weights
from tests.support.engine import oracle_logits
from tests.support.kernels import Rig, error
from tests.support.tiny_models import save_model
from tests.support.write_checkpoints import HIDDEN, INNER, SHAPES, WRITTEN

TOKENS = [5, 80, 17, 3, 44, 61, 9, 5, 80]
_SOURCES = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "square")
_SOURCES |= {"gate_proj": "up", "up_proj": "up", "down_proj": "down", "w1": "up", "w3": "up", "w2": "down"}
"""Which of a fixture's three matrices each module of a model gets."""


def save(folder, tensors, **config):
    """Writes the tensors as a checkpoint, and adds `config` to its config.json."""
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    configure(folder, **config)
    return folder


def configure(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def written(case):
    """Returns the tensors and the `quantization_config` of a fixture that `write_checkpoints` wrote."""
    path = WRITTEN / f"{case}.safetensors"
    with safe_open(path, "pt") as file:
        return load_file(path), json.loads(file.metadata()["quantization_config"])


def read_all(folder, tensors, settings):
    """Saves a fixture's tensors, and reads its three matrices back as the engine does."""
    weights = Weights(save(folder, tensors, quantization_config=settings), torch.float32)
    return {name: weights.read_quantised(name, *shape) for name, shape in SHAPES.items()}


def checkpoint(root, case, sources=None, changes=None, **shape):
    """Writes a quantised model and a plain one with the same values, and returns both folders.

    `sources` says which matrix a module gets, by the last part of its name. One that gets None stays plain.
    """
    stored, settings = written(case)
    matrices = read_all(root / "matrices", stored, settings)
    sources = _SOURCES | (sources or {})
    shape = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": 2} | shape
    packed, plain = (Path(save_model(root / name, **shape)) for name in ("packed", "plain"))
    tensors = load_file(plain / "model.safetensors")
    dequantised = {}
    for name, tensor in list(tensors.items()):
        module = name.removesuffix(".weight")
        source = sources.get(module.rpartition(".")[2])
        dequantised[name] = matrices[source].values() if source else tensor
        if source:
            del tensors[name]
            tensors |= {
                module + key.removeprefix(source): part for key, part in stored.items() if key.startswith(source)
            }
    if "ignore" in settings:
        settings["ignore"] = ["lm_head"]
    return str(save(packed, tensors, quantization_config=settings | (changes or {}))), str(save(plain, dequantised))


def distance(packed, plain, backend="reference"):
    """Returns the relative error of the engine's logits for `packed` against those of transformers for `plain`."""
    rig = Rig(packed, backend)
    return error(rig.logits(rig.line(TOKENS)), oracle_logits(plain, TOKENS))

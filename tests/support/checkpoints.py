"""Checkpoints built from the matrices that the formats' libraries wrote, and their unpacked twins."""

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


def save(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    configure(folder, **config)
    return folder


def configure(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def written(case):
    """Its tensors and its `quantization_config`."""
    with safe_open(path := WRITTEN / f"{case}.safetensors", "pt") as file:
        return load_file(path), json.loads(file.metadata()["quantization_config"])


def read_all(folder, tensors, settings):
    weights = Weights(save(folder, tensors, quantization_config=settings), torch.float32)
    return {name: weights.read_quantised(name, *shape) for name, shape in SHAPES.items()}


def checkpoint(root, case, sources=None, changes=None, **shape):
    """A quantised model, and a plain one with the same values.

    `sources` says which matrix a module gets, by the last part of its name. One that gets None stays plain.
    """
    stored, settings = written(case)
    matrices, sources = read_all(root / "matrices", stored, settings), _SOURCES | (sources or {})
    shape = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": 2} | shape
    packed, plain = (Path(save_model(root / name, **shape)) for name in ("packed", "plain"))
    ours, twins = load_file(plain / "model.safetensors"), {}
    for name, tensor in list(ours.items()):
        module = name.removesuffix(".weight")
        source = sources.get(module.rpartition(".")[2])
        twins[name] = matrices[source].values() if source else tensor
        if source:
            del ours[name]
            ours |= {module + key.removeprefix(source): part for key, part in stored.items() if key.startswith(source)}
    if "ignore" in settings:
        settings["ignore"] = ["lm_head"]
    return str(save(packed, ours, quantization_config=settings | (changes or {}))), str(save(plain, twins))


def distance(packed, plain, backend="reference"):
    """Between our logits for the one and those of transformers for the other."""
    rig = Rig(packed, backend)
    return error(rig.logits(rig.line(TOKENS)), oracle_logits(plain, TOKENS))

"""A draft as a model of transformers: opening it, running it on a pack, and writing it as a checkpoint."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from specfleet_api.settings import DraftQuantization, Quantization, StartupError
from specfleet_engine.checkpoint.hub import (
    TOKENIZER_FILES,
    fetch,
    find_local,
    is_gguf,
    names_gguf,
    read_json,
    shard_names,
)
from specfleet_engine.checkpoint.quantization.storage import AT_LOAD
from specfleet_engine.checkpoint.tied_head import HEAD_WEIGHT, TABLE_WEIGHT
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.cpu.library import usable_variants
from specfleet_engine.kernels.quantised import to_int8
from specfleet_engine.learning.attention import IMPLEMENTATION, Blocks
from specfleet_engine.learning.batches import Pack
from specfleet_engine.loader.backend_selection import find_obstacle
from specfleet_engine.loader.source import ModelSource, open_source, quantise
from specfleet_engine.models.hf_config import HeadFound, read_config

LOGIT_ROWS = 256
"""The most rows of logits that exist at once."""
_COPIED_FILES = [name for name in (*TOKENIZER_FILES, "generation_config.json") if "/" not in name]
_ROUTER = ".gate.weight"
_UNTRAINABLE = {"gemma3": "vision tower; name a text-only Gemma 3", "gpt_oss": "attention sinks"}
"""Maps a family to what the trainer lacks for it."""

Tensors = dict[str, torch.Tensor]


def open_trainable(model: str, revision: str | None) -> ModelSource:
    """Downloads a draft if it is on the hub. One that cannot be trained is refused before its weights are fetched."""
    path = find_local(model)
    if is_gguf(path) if path else names_gguf(model):
        raise StartupError(f"{model} is GGUF, which cannot be trained; name the checkpoint that it was made from")
    try:
        config = read_config(fetch(model, revision, weights=False))
    except HeadFound as found:
        raise StartupError(f"{model} is a trained head ({found.kind}), and only a draft model can be trained") from None
    if config.family in _UNTRAINABLE:
        raise StartupError(f"{model} cannot be trained, since the trainer has no {_UNTRAINABLE[config.family]}")
    if config.storages:
        raise StartupError(
            f"{model} is quantised already ({config.storages[0].method}), and cannot be trained; name the checkpoint"
            " that it was made from, and set the draft's quantization"
        )
    return open_source(model, revision)


class Draft:
    """Holds its weights in float32, and multiplies in bfloat16 where the device does that natively."""

    def __init__(self, source: ModelSource, device: torch.device, quantization: DraftQuantization) -> None:
        self.source = source
        self.device = device
        config = source.full_config
        served, self._int8_head = quantise(config, quantization, not find_obstacle(device.type, device, [config]))
        self.quantization = Quantization.INT8 if self._int8_head else Quantization.NONE
        """The format in which an engine on this device serves its layers."""
        if served.storage:
            self.quantization = Quantization(served.storage.method)
        self._in_bfloat16 = _has_bfloat16(device)
        self._fields = read_json(source.folder / "config.json") | {"tie_word_embeddings": config.tied}
        self.model = _load(source, self._fields).to(device)
        self.fingerprint = _fingerprint(self.model)
        """Of the weights that it was loaded with."""

    def states(self, pack: Pack, weights: Tensors | None = None) -> torch.Tensor:
        """Returns the last hidden state before each reply token, as [rows, hidden]. `weights` replace its own."""
        windows = [layer.window for layer in self.source.full_config.attention]
        blocks = {window: Blocks.of(pack, window) for window in set(windows)}
        inputs = {
            "input_ids": pack.tokens[None],
            "position_ids": pack.positions[None],
            "layer_blocks": [blocks[window] for window in windows],
            "use_cache": False,
        }
        body = {name.removeprefix("model."): value for name, value in (weights or {}).items() if name != HEAD_WEIGHT}
        with self._autocast():
            output = torch.func.functional_call(self.model.model, body, kwargs=inputs)
        states: torch.Tensor = output.last_hidden_state[0, pack.rows]
        return states

    def logits(self, states: torch.Tensor, weights: Tensors | None = None) -> torch.Tensor:
        with self._autocast():
            return functional.linear(states, weights[HEAD_WEIGHT] if weights else self.model.lm_head.weight).float()

    @torch.no_grad()
    def served_weights(self) -> Tensors:
        """Returns the weights as an engine will hold them: in the checkpoint's dtype, and then quantised."""
        weights = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            weight = parameter.to(self.source.full_config.dtype)
            if name == HEAD_WEIGHT:
                weight = to_int8(weight).values() if self._int8_head else weight
            elif weight.dim() > 1 and name != TABLE_WEIGHT and not name.endswith(_ROUTER):
                weight = self._quantised(weight)
            weights[name] = weight.float()
        return weights

    def save(self, folder: Path) -> None:
        """Writes an ordinary checkpoint. It leaves the model in the checkpoint's dtype, so training must be over."""
        self.model.to(self.source.full_config.dtype).save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
        for name in _COPIED_FILES:
            if (self.source.folder / name).exists():
                shutil.copyfile(self.source.folder / name, folder / name)
        # The base's own fields, since an older release of transformers would misread those that this one writes.
        (folder / "config.json").write_text(json.dumps(self._fields, indent=2))

    def _quantised(self, weight: torch.Tensor) -> torch.Tensor:
        if self.quantization == Quantization.NONE:
            return weight
        _, round_rows = AT_LOAD[self.quantization]
        return round_rows(weight.flatten(0, -2)).values().view(weight.shape)  # Experts come as a stack of matrices.

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._in_bfloat16)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return any("bf16" in variant for variant in usable_variants())


def _load(source: ModelSource, fields: dict[str, Any]) -> Any:
    """Gives transformers tensors and no folder, so that it reads no other file and runs no code of the model's."""
    Weights(source.folder, torch.float32)  # It refuses files that are missing or cut short.
    tensors: Tensors = {}
    for name in shard_names(source.folder):
        tensors |= load_file(source.folder / name)
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise StartupError(f"{name} in {source.folder} has values that are not finite floats; fetch it again")
    # A field such as attn_implementation can name a kernel on the hub.
    config = AutoConfig.for_model(**{name: value for name, value in fields.items() if "implementation" not in name})
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model, found = model_class.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        attn_implementation=IMPLEMENTATION,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    faults = [*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])]
    if faults:
        raise StartupError(f"the weights in {source.folder} lack {min(faults)} in the shape that config.json gives")
    return model


def _fingerprint(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().flatten()[::101].cpu().numpy().tobytes())
    return digest.hexdigest()

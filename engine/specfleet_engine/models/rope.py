"""Rotary position embeddings: reading their frequencies from a configuration, and tabulating them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from specfleet_engine.checkpoint.unsupported import UnsupportedModel

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")


class Rope(NamedTuple):
    """One way of rotating queries and keys by their positions."""

    frequencies: tuple[float, ...]
    """The inverse frequencies: for each pair of dimensions, the angle by which one position turns it."""
    magnitude: float = 1.0
    """What YaRN and LongRoPE multiply the turned dimensions by."""

    def without_rotation(self) -> "Rope":
        """Returns the RoPE of a layer that has no position embedding (NoPE)."""
        return Rope((0.0,) * len(self.frequencies))


def read_rope(
    hf_config: Any, layer_type: str | None = None, length: int | None = None, rotary_share: float = 1.0
) -> Rope:
    """Reads the RoPE of the layers of one type, or of all. Only LongRoPE depends on the sequence's `length`.

    `rotary_share` is the part of a head that the default RoPE turns. The family gives it, since in transformers most
    ignore a config's `partial_rotary_factor`.
    """
    parameters = hf_config.rope_parameters[layer_type] if layer_type else hf_config.rope_parameters
    rope_type = parameters["rope_type"]
    if rope_type not in _ROPE_TYPES:
        raise UnsupportedModel(f"rope_type {rope_type!r:.80} is not one of {', '.join(_ROPE_TYPES)}")
    theta = parameters["rope_theta"]
    if type(theta) not in (int, float) or not 0 < theta < math.inf:
        raise ValueError(f"rope_theta must be a positive number, not {theta!r:.80}")
    if rope_type == "default":
        dim = int(hf_config.head_dim * rotary_share)
        frequencies = 1 / theta ** (torch.arange(0, dim, 2).float() / dim)
        magnitude = 1.0
    else:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[rope_type](hf_config, seq_len=length, layer_type=layer_type)
    if not (frequencies * magnitude).isfinite().all():
        raise ValueError(f"RoPE's frequencies are not finite with {parameters!r:.200}")
    if not 0 < 2 * len(frequencies) <= hf_config.head_dim:
        raise ValueError(f"RoPE cannot turn {2 * len(frequencies)} of a head's {hf_config.head_dim} dimensions")
    return Rope(tuple(frequencies.tolist()), float(magnitude))


def default_max_positions(hf_config: Any) -> int:
    """Returns the length of the model's context. Under LongRoPE, it is as far as the short factors reach."""
    parameters = hf_config.rope_parameters
    positions: int = hf_config.max_position_embeddings
    if parameters.get("rope_type") == "longrope":
        return min(positions, int(parameters["original_max_position_embeddings"]))
    if parameters.get("rope_type") == "yarn" and parameters.get("factor"):
        # Qwen's model cards say to add YaRN to config.json, and leave max_position_embeddings as it was.
        return max(positions, int(parameters["factor"] * parameters["original_max_position_embeddings"]))
    return positions


def rope_tables(ropes: Sequence[Rope], positions: int) -> torch.Tensor:
    """Returns the cosines and sines, as [positions, ropes, 2, rotary_dim / 2]."""
    tables = []
    for rope in ropes:
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), torch.tensor(rope.frequencies))
        tables.append(rope.magnitude * torch.stack([angles.cos(), angles.sin()], dim=1))
    return torch.stack(tables, dim=1)

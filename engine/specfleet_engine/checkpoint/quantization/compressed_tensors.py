"""compressed-tensors, which llm-compressor writes. Its schemes for activations and KV are ignored."""

from typing import Any, NamedTuple

import torch

from specfleet_engine.checkpoint.quantization import base
from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.kernels.quantised import Quantised

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class _Scheme(NamedTuple):
    """How the weights of one of `config_groups` are stored."""

    storage: Storage
    packed: bool
    """Whether the codes are packed into int32 words."""
    dtype: torch.dtype
    """The dtype of codes that are not packed."""
    rows: int | None
    """How many outputs share a scale. None is all of them."""


class _Targets:
    """Matches modules by name, by a regular expression after `re:`, or by class."""

    def __init__(self, listed: list[str]) -> None:
        self._names = set(listed)
        self._patterns = [base.pattern(name[3:]) for name in listed if name.startswith("re:")]

    def closeness(self, module: str) -> int:
        """Returns 3 for a match by name, 2 by expression, 1 by class, and 0 for none. The closest group applies."""
        if module in self._names:
            return 3
        if any(pattern.match(module) for pattern in self._patterns):
            return 2
        return int(("Embedding" if module.endswith("embed_tokens") else "Linear") in self._names)


class CompressedTensors:
    """Reads int4, int8 or fp8 weights, with a scale for the whole matrix or for each row, group or block."""

    markers = ("weight_scale",)

    def __init__(self, settings: dict[str, Any]) -> None:
        sparse = (settings.get("sparsity_config") or {}).get("format", "dense")
        if sparse != "dense":
            raise base.NotImplementedSetting(f"its weights are stored sparse ({sparse!r:.80}), and must be dense")
        if settings.get("transform_config"):
            raise base.NotImplementedSetting("it has a transform_config, and rotated weights are not supported")
        self._left_out = _Targets(base.names(settings, "ignore"))
        self._groups = [
            (
                _Targets(base.names(group, "targets")),
                _scheme(group["weights"], group.get("format") or settings.get("format")),
            )
            for group in (settings.get("config_groups") or {}).values()
            if group.get("weights")
        ]

    def storage(self, module: str) -> Storage | None:
        scheme = None if self._left_out.closeness(module) else self._scheme(module)
        return scheme.storage if scheme else None

    def _scheme(self, module: str) -> _Scheme | None:
        ranked = [(targets.closeness(module), scheme) for targets, scheme in self._groups]
        closeness, scheme = max(ranked, key=lambda pair: pair[0], default=(0, None))
        return scheme if closeness else None

    def read(self, tensors: base.Tensors, module: str, outputs: int, inputs: int) -> Quantised:
        scheme = self._scheme(module)
        if not scheme:
            raise ValueError("it is quantised, but none of config_groups targets it")
        storage = scheme.storage
        bits = storage.bits
        rows = scheme.rows or outputs
        shape = (-(-outputs // rows), base.groups_in(inputs, storage))

        def by_output(tensor: torch.Tensor) -> torch.Tensor:
            """Expands scales or zero points to [outputs, groups]."""
            if tensor.shape != shape and not (shape[1] == 1 and tensor.numel() == shape[0]):
                raise ValueError(f"its scales or zeros are {list(tensor.shape)}, but config.json gives {list(shape)}")
            return tensor.reshape(shape)[torch.arange(outputs) // rows]

        if scheme.packed:
            words = tensors.get(f"{module}.weight_packed", base.WORDS, (outputs, -(-inputs * bits // 32)))
            codes = base.signed(base.unpack(words, bits)[:, :inputs], bits)
        else:
            codes = tensors.get(f"{module}.weight", (scheme.dtype,), (outputs, inputs))
            if bits == 4 and not -8 <= codes.min() <= codes.max() <= 7:
                raise ValueError("its weights do not fit the 4 bits that config.json gives")
        zeros = _zeros(tensors, f"{module}.weight_zero_point", scheme, outputs)
        input_groups = base.groups_of(tensors, f"{module}.weight_g_idx", inputs, storage)
        scales = by_output(tensors.get(f"{module}.weight_scale", base.FLOATS))
        return base.assemble(codes, scales, None if zeros is None else by_output(zeros), storage, groups=input_groups)


def _zeros(tensors: base.Tensors, name: str, scheme: _Scheme, outputs: int) -> torch.Tensor | None:
    if not scheme.storage.zeros:
        if name in tensors and tensors.get(name, (scheme.dtype, *base.WORDS, *base.FLOATS)).float().any():
            raise ValueError("it has zero points, but config.json calls it symmetric")
        return None
    zeros = tensors.get(name, (torch.int8, *base.WORDS))
    bits = scheme.storage.bits
    if zeros.dtype == torch.int8:
        return zeros
    if zeros.dim() != 2 or not zeros.numel():
        raise ValueError(f"its packed zero points are {list(zeros.shape)}, and must be a matrix")
    return base.signed(base.unpack(zeros.T, bits).T[:outputs], bits)  # They are packed along the outputs.


def _scheme(weights: dict[str, Any], layout: object) -> _Scheme:
    packed = base.one_of({"format": layout}, "format", _LAYOUTS) == "pack-quantized"
    is_int = base.one_of(weights, "type", ("int",) if packed else ("int", "float"), "int") == "int"
    bits = base.one_of(weights, "num_bits", (4, 8) if is_int else (8,), 8)
    symmetric = base.one_of(weights, "symmetric", (True, False) if is_int else (True,), True)
    strategy = base.one_of(weights, "strategy", ("tensor", "channel", "group", "block"))
    rows = None if strategy == "tensor" else 1
    group = base.group_size(weights) if strategy == "group" else None
    if strategy == "block":
        rows, group = base.block_size(weights, "block_structure")
    ordered = bool(group) and weights.get("actorder") in (True, "group", "dynamic")
    storage = Storage("compressed-tensors", bits, group, zeros=not symmetric, ordered=ordered)
    return _Scheme(storage, packed, torch.int8 if is_int else torch.float8_e4m3fn, rows)

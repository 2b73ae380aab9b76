"""compressed-tensors, which llm-compressor writes. Its schemes for activations and KV are passed over."""

from typing import Any, NamedTuple

import torch

from specfleet_engine.checkpoint.quantization import base
from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.kernels.quantised import Quantised

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class _Scheme(NamedTuple):
    storage: Storage
    packed: bool
    dtype: torch.dtype
    rows: int | None
    """The outputs that share a scale, if not all do."""


class _Targets:
    """Modules by name, by an expression after `re:`, or by class."""

    def __init__(self, listed: list[str]) -> None:
        self._names = set(listed)
        self._patterns = [base.pattern(name[3:]) for name in listed if name.startswith("re:")]

    def closeness(self, module: str) -> int:
        """0 if nothing matches. Of several groups, the closest holds."""
        if module in self._names:
            return 3
        if any(pattern.match(module) for pattern in self._patterns):
            return 2
        return int(("Embedding" if module.endswith("embed_tokens") else "Linear") in self._names)


class CompressedTensors:
    marker = "weight_scale"

    def __init__(self, settings: dict[str, Any]) -> None:
        if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise ValueError(f"its weights are stored sparse ({sparse!r:.80}), and only dense ones are supported")
        if settings.get("transform_config"):
            raise ValueError("it has a transform_config, and rotated weights are not supported")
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
        ranked = [(closeness, scheme) for targets, scheme in self._groups if (closeness := targets.closeness(module))]
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def read(self, tensors: base.Tensors, module: str, outputs: int, inputs: int) -> Quantised:
        if not (scheme := self._scheme(module)):
            raise ValueError("it is quantised, but none of config_groups targets it")
        storage, bits, rows = scheme.storage, scheme.storage.bits, scheme.rows or outputs
        shape = -(-outputs // rows), base.groups_in(inputs, storage)

        def by_output(tensor: torch.Tensor) -> torch.Tensor:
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
        places = base.groups_of(tensors, f"{module}.weight_g_idx", inputs, storage)
        scales = by_output(tensors.get(f"{module}.weight_scale", base.FLOATS))
        return base.assemble(codes, scales, None if zeros is None else by_output(zeros), storage, places)


def _zeros(tensors: base.Tensors, name: str, scheme: _Scheme, outputs: int) -> torch.Tensor | None:
    if not scheme.storage.zeros:
        if name in tensors and tensors.get(name, (scheme.dtype, *base.WORDS, *base.FLOATS)).float().any():
            raise ValueError("it has zero points, but config.json calls it symmetric")
        return None
    zeros, bits = tensors.get(name, (torch.int8, *base.WORDS)), scheme.storage.bits
    if zeros.dtype == torch.int8:
        return zeros
    if zeros.dim() != 2 or not zeros.numel():
        raise ValueError(f"its packed zero points are {list(zeros.shape)}, and must be a matrix")
    return base.signed(base.unpack(zeros.T, bits).T[:outputs], bits)  # they are packed along the outputs


def _scheme(weights: dict[str, Any], layout: object) -> _Scheme:
    packed = base.one_of({"format": layout}, "format", _LAYOUTS) == "pack-quantized"
    whole = base.one_of(weights, "type", ("int",) if packed else ("int", "float"), "int") == "int"
    bits = base.one_of(weights, "num_bits", (4, 8) if whole else (8,), 8)
    symmetric = base.one_of(weights, "symmetric", (True, False) if whole else (True,), True)
    strategy = base.one_of(weights, "strategy", ("tensor", "channel", "group", "block"))
    rows, group = None if strategy == "tensor" else 1, base.group_size(weights) if strategy == "group" else None
    if strategy == "block":
        block = weights.get("block_structure")
        if not isinstance(block, list) or len(block) != 2 or not all(type(n) is int and n > 0 for n in block):
            raise ValueError(f"block_structure must be two positive numbers, not {block!r:.80}")
        rows, group = block
    ordered = bool(group) and weights.get("actorder") in (True, "group", "dynamic")
    storage = Storage("compressed-tensors", bits, group, not symmetric, ordered)
    return _Scheme(storage, packed, torch.int8 if whole else torch.float8_e4m3fn, rows)

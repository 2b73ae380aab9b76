"""The layout of AutoGPTQ and GPTQModel."""

from typing import Any

from specfleet_engine.checkpoint.quantization import base
from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.kernels.quantised import Quantised

_LAYOUTS = ("gptq", "gptq_v2")
_ONLY = "modules_in_block_to_quantize"


class Gptq:
    """Reads 4-bit or 8-bit weights, stored as [inputs * bits / 32, outputs] words."""

    markers = ("qweight",)

    def __init__(self, settings: dict[str, Any]) -> None:
        base.one_of(settings, "is_marlin_format", (False,), False)
        base.one_of(settings, "pack_dtype", ("int32",), "int32")
        layout_key = "checkpoint_format" if "checkpoint_format" in settings else "format"
        layout = base.one_of(settings, layout_key, _LAYOUTS, "gptq")
        self._zero_offset = 1 if layout == "gptq" else 0  # The first version stores each zero point minus one.
        self._default = _storage(settings)
        self._quantises_lm_head = bool(settings.get("lm_head"))
        steps = settings.get(_ONLY) or []
        self._only = tuple(name for step in steps for name in base.names({_ONLY: step}, _ONLY))
        """If there are any, only the modules whose names end in one of these are quantised."""
        self._overrides = [
            (base.pattern(key[2:]), None)
            if key.startswith("-:")
            else (base.pattern(key.removeprefix("+:")), _storage(settings | changes))
            for key, changes in (settings.get("dynamic") or {}).items()
        ]
        """GPTQModel's `dynamic`: patterns of modules that are left plain (-:) or have other settings (+:)."""

    def storage(self, module: str) -> Storage | None:
        is_quantised = self._quantises_lm_head if module == base.HEAD else module.endswith(self._only or "")
        if not is_quantised:
            return None
        return next((storage for pattern, storage in self._overrides if pattern.match(module)), self._default)

    def read(self, tensors: base.Tensors, module: str, outputs: int, inputs: int) -> Quantised:
        storage = self.storage(module) or self._default
        bits = storage.bits
        groups = base.groups_in(inputs, storage)
        words = tensors.get(f"{module}.qweight", base.WORDS, (-(-inputs * bits // 32), outputs))
        codes = base.signed(base.unpack(words.T, bits)[:, :inputs], bits)
        words = tensors.get(f"{module}.qzeros", base.WORDS, (groups, -(-outputs * bits // 32)))
        zeros = base.signed((base.unpack(words, bits).T[:outputs] + self._zero_offset) & ((1 << bits) - 1), bits)
        scales = tensors.get(f"{module}.scales", base.FLOATS, (groups, outputs)).T
        input_groups = base.groups_of(tensors, f"{module}.g_idx", inputs, storage)
        return base.assemble(codes, scales, zeros, storage, groups=input_groups)


def _storage(settings: dict[str, Any]) -> Storage:
    bits = base.one_of(settings, "bits", (4, 8))
    group = base.group_size(settings, 128)
    ordered = bool(group and settings.get("desc_act") and not settings.get("static_groups"))
    return Storage("gptq", bits, group, zeros=not settings.get("sym", True), ordered=ordered)

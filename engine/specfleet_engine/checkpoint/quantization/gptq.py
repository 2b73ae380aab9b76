"""The layout of AutoGPTQ and GPTQModel."""

from typing import Any

from specfleet_engine.checkpoint.quantization import base
from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.kernels.quantised import Quantised

_LAYOUTS = ("gptq", "gptq_v2")
_ONLY = "modules_in_block_to_quantize"


class Gptq:
    marker = "qweight"

    def __init__(self, settings: dict[str, Any]) -> None:
        base.one_of(settings, "is_marlin_format", (False,), False)
        base.one_of(settings, "pack_dtype", ("int32",), "int32")
        layout = base.one_of(
            settings, "checkpoint_format" if "checkpoint_format" in settings else "format", _LAYOUTS, "gptq"
        )
        self._zero_offset = int(layout == "gptq")  # the first version stores each zero less one
        self._usual, self._head = _storage(settings), bool(settings.get("lm_head"))
        steps = settings.get(_ONLY) or []
        self._only = tuple(name for step in steps for name in base.names({_ONLY: step}, _ONLY))
        self._rules = [
            (base.pattern(key[2:]), None)
            if key.startswith("-:")
            else (base.pattern(key.removeprefix("+:")), _storage(settings | changes))
            for key, changes in (settings.get("dynamic") or {}).items()
        ]

    def storage(self, module: str) -> Storage | None:
        if not (self._head if module == base.HEAD else module.endswith(self._only or "")):
            return None
        return next((storage for rule, storage in self._rules if rule.match(module)), self._usual)

    def read(self, tensors: base.Tensors, module: str, outputs: int, inputs: int) -> Quantised:
        storage = self.storage(module) or self._usual
        bits, groups = storage.bits, base.groups_in(inputs, storage)
        words = tensors.get(f"{module}.qweight", base.WORDS, (-(-inputs * bits // 32), outputs))
        codes = base.signed(base.unpack(words.T, bits)[:, :inputs], bits)
        words = tensors.get(f"{module}.qzeros", base.WORDS, (groups, -(-outputs * bits // 32)))
        zeros = base.signed((base.unpack(words, bits).T[:outputs] + self._zero_offset) & (1 << bits) - 1, bits)
        scales = tensors.get(f"{module}.scales", base.FLOATS, (groups, outputs)).T
        places = base.groups_of(tensors, f"{module}.g_idx", inputs, storage)
        return base.assemble(codes, scales, zeros, storage, places)


def _storage(settings: dict[str, Any]) -> Storage:
    bits, group = base.one_of(settings, "bits", (4, 8)), base.group_size(settings, 128)
    ordered = bool(group and settings.get("desc_act") and not settings.get("static_groups"))
    return Storage("gptq", bits, group, not settings.get("sym", True), ordered)

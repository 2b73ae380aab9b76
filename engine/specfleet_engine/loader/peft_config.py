"""Reads a LoRA adapter's adapter_config.json, and refuses whatever would make PEFT do more than add `b @ a`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import regex  # type: ignore[import-untyped]

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.hub import read_json

_DEFAULT_RANK = 8
_DEFAULT_ALPHA = 8
"""PEFT's defaults."""
_MATCH_TIMEOUT_S = 1
"""The file's patterns are regular expressions, and one of those can take for ever."""
_MERGE = "merge the adapter into its model with PEFT's merge_and_unload, and serve that"

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules that were trained",
    "lora_bias": "a bias of its own",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "changes to bare parameters, such as experts",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
}
_HARMLESS = (
    *("use_rslora", "runtime_config", "megatron_config", "velora_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
"""PEFT names each variant `use_*` or `*_config`. These are the only such fields that leave a trained adapter plain."""
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora", "lora_ga")
"""Under any other `init_lora_weights`, such as PiSSA, PEFT changes the base model's weights as it loads the adapter."""


class PeftConfig:
    """Says which modules an adapter changes, and at what rank and scale. Modules go by their names in its own file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fields = read_json(path)
        self._refuse_variants()
        self._rank = self._field("r", _is_rank, "a whole number above 0", _DEFAULT_RANK)
        self._alpha = self._field("lora_alpha", _is_number, "a number", _DEFAULT_ALPHA)
        self._ranks = self._field("rank_pattern", _map_of(_is_rank), "a map of whole numbers above 0", {})
        self._alphas = self._field("alpha_pattern", _map_of(_is_number), "a map of numbers", {})
        self._rank_stabilised = self._field("use_rslora", lambda value: type(value) is bool, "true or false", False)
        self._targets = self._field("target_modules", _one_or_list_of(str), "a pattern or a list of names", None)
        self._excluded = self._field("exclude_modules", _one_or_list_of(str), "a pattern or a list of names", [])
        self._layers = self._field("layers_to_transform", _one_or_list_of(int), "a number or a list of them", [])

    def rank(self, module: str) -> int:
        return int(self._override(self._ranks, module, self._rank))

    def scaling(self, module: str) -> float:
        """alpha / rank, or with `use_rslora`, alpha / sqrt(rank)."""
        rank = self.rank(module)
        return self._override(self._alphas, module, self._alpha) / (math.sqrt(rank) if self._rank_stabilised else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT would adapt this module. It passes over the tensors of any other."""
        if self._names(self._excluded, module):
            return False
        if isinstance(self._targets, str):
            return self._targets.lower() == "all-linear" or self._names(self._targets, module)
        if self._targets is None or module in self._targets:
            return True
        layers = self._layers if isinstance(self._layers, list) else [self._layers]
        index = next((int(part) for part in module.split(".") if part.isdecimal()), None)
        return self._names(self._targets, module) and (not layers or index in layers)

    def _refuse_variants(self) -> None:
        fields = self._fields
        if fields.get("peft_type") != "LORA":
            raise self._error(f"has peft_type {fields.get('peft_type')!r:.40}, and only LORA adapters are served")
        if fields.get("task_type") not in (None, "CAUSAL_LM"):
            raise self._error(f"has task_type {fields['task_type']!r:.40}, and only CAUSAL_LM adapters are served")
        for name, value in fields.items():
            is_variant = (name.startswith("use_") or name.endswith("_config")) and name not in _HARMLESS
            if value and (is_variant or name in _UNSUPPORTED):
                feature = _UNSUPPORTED.get(name, "a variant of LoRA")
                raise self._error(f"sets {name:.80} ({feature}), which is not supported; {_MERGE}")
        if fields.get("bias") not in (None, "none"):
            raise self._error(f"sets bias to {fields['bias']!r:.40}, and trained biases are not supported; {_MERGE}")
        init = fields.get("init_lora_weights")
        if isinstance(init, str) and init.lower() not in _PLAIN_INITS:
            raise self._error(
                f"has init_lora_weights {init!r:.40}, with which PEFT changes the base model too; save the adapter with"
                f" path_initial_model_for_weight_conversion, or {_MERGE}"
            )

    def _field(self, name: str, is_valid: Callable[[Any], bool], wanted: str, default: Any) -> Any:
        value = self._fields.get(name)
        if value is None:
            return default
        if not is_valid(value):
            raise self._error(f"must have {wanted} as {name}, not {value!r:.80}")
        return value

    def _override(self, patterns: dict[str, float], module: str, default: float) -> float:
        """The value of the first pattern that matches the module's name from one of its dots to its end."""
        return next((value for key, value in patterns.items() if self._matches(rf"(.*\.)?({key})", module)), default)

    def _names(self, names: str | list[str], module: str) -> bool:
        """A string is a pattern for the whole name. A list holds whole names, or their last parts."""
        if isinstance(names, str):
            return self._matches(names, module)
        return any(f".{module}".endswith(f".{name}") for name in names)

    def _matches(self, pattern: str, module: str) -> bool:
        try:
            return regex.fullmatch(pattern, module, timeout=_MATCH_TIMEOUT_S, concurrent=True) is not None
        except (regex.error, TimeoutError) as error:
            raise self._error(f"has a pattern that cannot be matched, {pattern!r:.120}: {error}") from error

    def _error(self, complaint: str) -> StartupError:
        return StartupError(f"{self._path} {complaint}")


def _is_rank(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63


def _map_of(is_valid: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_valid, value.values()))


def _one_or_list_of(kind: type) -> Callable[[object], bool]:
    return lambda value: all(type(each) is kind for each in (value if isinstance(value, list) else [value]))

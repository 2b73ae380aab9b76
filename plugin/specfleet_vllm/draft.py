"""Completes `--speculative-config`: the method that the draft needs, and the largest K that it allows."""

import copy
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

from specfleet_vllm.checkpoints import Checkpoint
from specfleet_vllm.failures import StartupError

K_KEY = "num_speculative_tokens"
_RECURRENT_K = 3
"""The largest K of a target with Mamba or linear-attention layers."""
_SHORT_FLAGS = {"spec_method": "method", "spec_model": "model", "spec_tokens": K_KEY}
_METHODS_WITHOUT_CHECKPOINT = ("ngram", "[ngram]", "ngram_gpu", "suffix", "custom_class", "extract_hidden_states")
_SPECULATORS_TYPES: dict[str, dict[str, Any]] = {
    "eagle": {"method": "eagle"},
    "eagle3": {"method": "eagle3"},
    "peagle": {"method": "eagle3", "parallel_drafting": True},
    "dflash": {"method": "dflash"},
    "dflash2": {"method": "dflash"},
    "dspark": {"method": "dspark"},
}
"""What each type of draft in the `speculators` format needs."""


class Detected(NamedTuple):
    """What vLLM itself makes of a draft."""

    method: str
    mtp_layers: int | None = None


def speculative_config(args: Namespace) -> dict[str, Any] | None:
    """Moves `--spec-method`, `--spec-model` and `--spec-tokens` into the config, and returns that."""
    if not isinstance(args.speculative_config or {}, dict):
        raise StartupError("--speculative-config must be a JSON object")
    config = {key.replace("-", "_"): value for key, value in (args.speculative_config or {}).items()}
    for attribute, key in _SHORT_FLAGS.items():
        value = getattr(args, attribute, None)
        if value is None:
            continue
        if key in config:
            raise StartupError(f"give {key} in --speculative-config or in --{attribute.replace('_', '-')}, not both")
        config[key] = value
        setattr(args, attribute, None)
    k = config.get(K_KEY)
    if k is not None and (type(k) is not int or k < 1):
        raise StartupError(f"{K_KEY} in --speculative-config must be a whole number from 1 up, not {k!r}")
    if not isinstance(config.get("model") or "", str):
        raise StartupError(f"model in --speculative-config must be a name or a folder, not {config['model']!r}")
    return config or None


def draft_checkpoint(config: dict[str, Any] | None, args: Namespace) -> Checkpoint | None:
    """Returns the checkpoint that the config names, if it names one."""
    if not config or not config.get("model") or config.get("method", config["model"]) in _METHODS_WITHOUT_CHECKPOINT:
        return None
    return Checkpoint.of(config["model"], config.get("revision"), args)


def complete(
    config: dict[str, Any], target: Checkpoint, draft: Checkpoint | None, detect: Callable[[dict[str, Any]], Detected]
) -> dict[str, Any]:
    """Returns the config with a `method`, and with a K that the draft allows. A method that was given is kept."""
    if draft is None and config.get("model") in ("ngram", "[ngram]"):
        return {"method": "ngram", **config}
    layout = draft.config() if draft and draft.is_readable else {}
    config = dict(config) if config.get("method") else config | method_of(layout)
    is_target = draft is not None and draft.name == target.name
    if draft and not config.get("method") and "." in draft.name and "/" not in draft.name:
        config["method"] = "draft_model"  # Without a method, vLLM 0.32 imports such a name as a class.
    mtp_layers = None
    if config.get("method") == "mtp" or (draft and not config.get("method")):
        config["method"], mtp_layers = detect(config)
    if config.get("method") == "mtp" and (is_target or draft is None):
        config.pop("model", None)  # vLLM then reads the layers as it reads the target, in its quantisation.
        if target.revision:
            config.setdefault("revision", target.revision)
    if config.get(K_KEY):
        config[K_KEY] = _allowed_k(config[K_KEY], config.get("method"), layout, mtp_layers)
    return config


def fit_target(config: dict[str, Any], copies_state: Callable[[], bool]) -> dict[str, Any]:
    """Lowers the K of a target whose every request reserves a copy of its recurrent state for each draft token.

    vLLM reserves them by the largest K, at K = 0 too, so a high one would leave room for few requests.
    """
    if (config.get(K_KEY) or 0) <= _RECURRENT_K or not copies_state():
        return config
    print(f"specfleet: the largest K is {_RECURRENT_K}, since each draft token copies the target's state", flush=True)
    return config | {K_KEY: _RECURRENT_K}


def copies_state(args: Namespace) -> bool:
    """Asks vLLM whether it copies a recurrent state of the target for each draft token. That reads no weights."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    model = AsyncEngineArgs.from_cli_args(copy.deepcopy(args)).create_model_config()
    return bool(model.is_hybrid or model.is_attention_free) and not getattr(args, "use_replayssm", False)


def method_of(layout: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that a draft's config.json calls for, or none if vLLM can tell them itself.

    vLLM tells most EAGLE-3 and DFlash drafts by their name, which a copy in a folder need not have.
    """
    kind = layout.get("speculators_model_type")
    if kind:
        return _SPECULATORS_TYPES.get(kind, {})
    architectures = " ".join(layout.get("architectures") or []).lower()
    if "dspark" in architectures:
        return {"method": "dspark"}
    if "dflash" in architectures:
        return {"method": "dflash"}
    # The EAGLE authors' drafts pass for one-layer language models, but have a vocabulary of their own.
    if "eagle3" in architectures or ("draft_vocab_size" in layout and architectures.endswith("forcausallm")):
        return {"method": "eagle3"}
    return {}


def ask_vllm(args: Namespace, config: dict[str, Any]) -> Detected:
    """Has vLLM build a throwaway config for the draft. That reads no weights."""
    from vllm.config import ParallelConfig
    from vllm.engine.arg_utils import AsyncEngineArgs

    trial = copy.deepcopy(args)
    trial.speculative_config = {key: config[key] for key in ("model", "revision", "method") if config.get(key)}
    trial.speculative_config[K_KEY] = 1
    engine_args = AsyncEngineArgs.from_cli_args(trial)
    built = engine_args.create_speculative_config(engine_args.create_model_config(), ParallelConfig())
    return Detected(built.method, getattr(built.draft_model_config.hf_config, "n_predict", None))


def _allowed_k(k: int, method: str | None, layout: dict[str, Any], mtp_layers: int | None) -> int:
    if method == "dflash":
        # A block holds the last token and the masks that the draft fills in.
        block_size = (layout.get("dflash_config") or {}).get("block_size") or layout.get("block_size")
        if block_size is not None and (type(block_size) is not int or block_size < 2):
            raise StartupError(f"block_size in the draft's config.json must be a whole number over 1: {block_size!r}")
        return min(k, block_size - 1) if block_size else k
    if method == "mtp" and mtp_layers and k > mtp_layers:
        return k - k % mtp_layers  # vLLM goes round the layers a whole number of times.
    return k

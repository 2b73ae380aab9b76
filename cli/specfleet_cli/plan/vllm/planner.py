"""Makes the plan of a resource under vLLM: its memory, and how many sequences its KV pool holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from specfleet_api.resource import RuntimeName, Spec
from specfleet_api.settings import Dtype, KvDtype
from specfleet_api.util.quantity import format_bytes, parse_bytes
from specfleet_api.vllm_rules import refusals
from specfleet_cli.plan.errors import CannotSize, PlanError
from specfleet_cli.plan.hardware import Hardware, engine_hardware
from specfleet_cli.plan.manifest import Resource
from specfleet_cli.plan.memory import MemoryPrediction
from specfleet_cli.plan.planner import PlanOptions, SequenceCapacity, usual_context
from specfleet_cli.plan.vllm.cache import CacheFormat, LayerCache, layer_caches
from specfleet_cli.plan.vllm.checkpoint import Checkpoint, optional_size, read_checkpoint
from specfleet_cli.plan.vllm.pool import Pool
from specfleet_cli.plan.vllm.weights import CONFIG, WeightSize, weight_size
from specfleet_engine.models.model_kind import check_generates_text
from specfleet_operator.runtimes.base import CPU_KV_SIZE
from specfleet_operator.runtimes.vllm import Vllm

# These two are assumed, not measured.
_GPU_PROCESS_BYTES = 1 << 30
"""The CUDA context, the collectives' buffers and the CUDA graphs."""
_LOGIT_BYTES = 16
"""A logit in float32, and the copies that sampling makes of it."""
_UNKNOWN_MAX_LEN = 2048
"""What vLLM takes for the length of a model whose config gives none."""
_MEMORY_FLAGS = (
    "--block-size",
    "--cpu-offload-gb",
    "--disable-sliding-window",
    "--hf-overrides",
    "--language-model-only",
    "--mamba-ssm-cache-dtype",
)


@dataclass(frozen=True)
class VllmPlan:
    """Everything that is predicted for one resource under vLLM."""

    name: str
    spec: Spec
    context: int
    hardware: Hardware
    memory: MemoryPrediction
    weights_from: str | None
    """What told the size of the target's weights."""
    capacities: list[SequenceCapacity]
    """Empty unless it fits."""
    unsized: list[str]
    """Each part of the memory that is left out, and why."""
    warnings: list[str]
    refusal: str | None = None
    """Why the bundled engine cannot load it, if the resource asks for that engine."""
    manifest: dict[str, Any] | None = None
    """With a `refusal`, the resource changed to `runtime: vLLM`."""

    @property
    def fits(self) -> bool | None:
        """None if what is known fits, but some part is not known, or a CPU pod has no limit to compare with."""
        if self.memory.problem:
            return False
        return True if self.hardware.memory_bytes and not self.unsized else None


@dataclass
class _Model:
    """What is known of the target or of the draft."""

    weights: WeightSize | None = None
    layers: list[LayerCache] | None = None


def suggest_vllm(resource: Resource, options: PlanOptions, refusal: str) -> VllmPlan:
    """Plans a resource that the bundled engine refuses as if it said `runtime: vLLM`, and gives that manifest."""
    spec = resource.spec.model_copy(update={"runtime": RuntimeName.VLLM})
    plan = make_vllm_plan(resource.name, spec, options)
    document = resource.document
    metadata = document["metadata"]
    manifest = {
        "apiVersion": document["apiVersion"],
        "kind": document["kind"],
        "metadata": {key: metadata[key] for key in ("name", "namespace", "labels", "annotations") if key in metadata},
        "spec": {"runtime": None} | document["spec"] | {"runtime": RuntimeName.VLLM.value},
    }
    changes = [f"Before the manifest can be applied: {message}." for message in refusals(spec)]
    if spec.image:
        changes.append("Before the manifest can be applied: spec.image must be an image of vLLM, or be removed.")
    return replace(plan, warnings=[*changes, *plan.warnings], refusal=refusal, manifest=manifest)


def make_vllm_plan(name: str, spec: Spec, options: PlanOptions) -> VllmPlan:
    """Sizes as much as the models' files allow. Raises `PlanError` or `StartupError` if they cannot be read at all."""
    hardware = engine_hardware(spec, options.hardware)
    checkpoint = read_checkpoint(spec.target.model, spec.target.revision, options.target_config)
    _check_target(spec, checkpoint)
    max_len = spec.target.max_model_len or checkpoint.default_max_len or _UNKNOWN_MAX_LEN
    context = usual_context(options, max_len)
    unsized: list[str] = []
    cache_format = _cache_format(spec, checkpoint)
    target = _size_model(checkpoint, cache_format, spec.target.quantization == "fp8", "target", unsized)
    models = [target]
    if spec.draft and spec.draft.model == spec.target.model and _mtp_layers(checkpoint):
        models.append(_mtp_draft(checkpoint, target))
    elif spec.draft:
        draft = read_checkpoint(spec.draft.model, spec.draft.revision, options.draft_config)
        models.append(_size_model(draft, cache_format, spec.draft.quantization == "fp8", "draft", unsized))
    memory = _predict_memory(spec, hardware, models, _working_bytes(spec, checkpoint, cache_format.value_bytes))
    capacities = []
    layers = [layer for model in models for layer in model.layers or ()]
    if memory.kv_bytes and not memory.problem and not unsized:
        pool = Pool(spec, layers, memory.kv_bytes // _ranks_counted(spec, hardware))
        if not hardware.is_gpu and not spec.kv_cache.size and not spec.target.max_model_len:
            max_len = max(context, pool.longest_request(max_len))  # The operator has vLLM shorten it to fit.
        memory = replace(memory, problem=pool.problem(max_len))
        if not memory.problem:
            capacities = [pool.capacity(tokens) for tokens in dict.fromkeys((context, max_len))]
    return VllmPlan(
        name=name,
        spec=spec,
        context=context,
        hardware=hardware,
        memory=memory,
        weights_from=target.weights.source if target.weights else None,
        capacities=capacities,
        unsized=unsized,
        warnings=[f"{setting} may change the memory, and is not counted." for setting in _uncounted_settings(spec)],
    )


def _uncounted_settings(spec: Spec) -> Iterator[str]:
    if spec.target.slots:
        yield "The room for adapters"
    for flag in (spec.vllm and spec.vllm.args) or ():
        if flag.startswith(_MEMORY_FLAGS):
            yield flag.partition("=")[0]


def _check_target(spec: Spec, checkpoint: Checkpoint) -> None:
    """Refuses what vLLM would."""
    path = checkpoint.folder / "config.json"
    if checkpoint.is_head:
        raise PlanError(f"{path} describes a trained head, which can only be a draft")
    check_generates_text(checkpoint.data, path)
    heads = optional_size(checkpoint.text, "num_attention_heads")
    ranks = spec.target.tensor_parallel
    if heads and heads % ranks:
        raise PlanError(f"a tensor-parallel size of {ranks} does not divide the model's {heads} query heads")
    overridden = any(flag.startswith("--hf-overrides") for flag in (spec.vllm and spec.vllm.args) or ())
    max_len = spec.target.max_model_len
    if max_len and max_len > (checkpoint.max_positions or max_len) and not overridden:
        raise PlanError(f"spec.target.maxModelLen is {max_len}, but the model has {checkpoint.max_positions}")


def _cache_format(spec: Spec, target: Checkpoint) -> CacheFormat:
    kv_dtype = KvDtype(spec.kv_cache.dtype)
    settings = target.quantization or {}
    if kv_dtype == KvDtype.AUTO and settings.get("quant_method") == "modelopt":  # vLLM follows such a checkpoint.
        scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
        if str(scheme).upper() == "FP8" or (isinstance(scheme, dict) and scheme.get("num_bits") == 8):
            kv_dtype = KvDtype.FP8
    return CacheFormat(
        ranks=spec.target.tensor_parallel,
        value_bytes=_value_bytes(spec.target.dtype),
        kv_dtype=kv_dtype,
        full_layers=frozenset(spec.kv_cache.full_precision_layers or ()),
        float32_states=spec.device == "cpu",
    )


def _value_bytes(dtype: Dtype) -> int:
    """Returns the size of a plain value. Left to itself, vLLM runs even a float32 model in 16 bits."""
    return 4 if dtype == Dtype.FLOAT32 else 2


def _size_model(
    checkpoint: Checkpoint, cache_format: CacheFormat, to_fp8: bool, role: str, unsized: list[str]
) -> _Model:
    model = _Model()
    with _noting(f"The {role}'s weights", unsized):
        model.weights = weight_size(checkpoint, cache_format.value_bytes, to_fp8)
    with _noting(f"The {role}'s KV", unsized):
        model.layers = layer_caches(checkpoint, cache_format)
    return model


@contextmanager
def _noting(part: str, unsized: list[str]) -> Iterator[None]:
    try:
        yield
    except CannotSize as error:
        unsized.append(f"{part} cannot be sized: {error}.")


def _mtp_layers(checkpoint: Checkpoint) -> int | None:
    names = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
    return optional_size(checkpoint.text, *names)


def _mtp_draft(checkpoint: Checkpoint, target: _Model) -> _Model:
    """Sizes the target's own layers for multi-token prediction like its others. Its files include them already."""
    count = _mtp_layers(checkpoint) or 0
    draft = _Model()
    if target.weights and target.weights.source == CONFIG:
        layers = optional_size(checkpoint.text, "num_hidden_layers") or len(checkpoint.text.layer_types)
        draft.weights = WeightSize(target.weights.size_bytes * count // layers, CONFIG)
    if target.layers:
        draft.layers = [LayerCache(max(layer.token_bytes for layer in target.layers))] * count
    return draft


def _working_bytes(spec: Spec, target: Checkpoint, value_bytes: int) -> int:
    """Estimates one rank's activations in the largest pass, and its logits."""
    hidden = optional_size(target.text, "hidden_size") or 0
    inner = optional_size(target.text, "intermediate_size") or 4 * hidden
    activations = spec.batching.max_tokens * (4 * hidden + 3 * inner // spec.target.tensor_parallel)
    logits = spec.batching.max_sequences * (optional_size(target.text, "vocab_size") or 0)
    return activations * value_bytes + logits * _LOGIT_BYTES


def _ranks_counted(spec: Spec, hardware: Hardware) -> int:
    """A GPU holds one rank, and a CPU pod all of its own."""
    return 1 if hardware.is_gpu else spec.target.ranks_per_pod


def _predict_memory(spec: Spec, hardware: Hardware, models: list[_Model], working_bytes: int) -> MemoryPrediction:
    """Adds up one GPU or one CPU pod. Every rank is taken to hold an even share of the weights."""
    ranks = _ranks_counted(spec, hardware)
    target_bytes, *draft_bytes = (
        model.weights.size_bytes * ranks // spec.target.ranks if model.weights else 0 for model in models
    )
    process = _GPU_PROCESS_BYTES if hardware.is_gpu else Vllm().overhead(spec).memory_bytes
    fixed = target_bytes + sum(draft_bytes) + ranks * working_bytes + process
    kv_size = spec.kv_cache.size or (None if hardware.is_gpu else CPU_KV_SIZE)
    available = hardware.memory_bytes
    if kv_size:
        kv = ranks * parse_bytes(kv_size)
    else:
        assert available
        available = int(available * spec.kv_cache.memory_fraction)
        kv = max(0, available - fixed)
    problem = None
    if available and (not kv or fixed + kv > available):
        problem = (
            f"it needs {format_bytes(fixed + kv)}{'' if kv else ' before any KV'}, and may use"
            f" {format_bytes(available)}; give it more memory or more ranks, or name a quantised checkpoint"
        )
    # Without the weights' size, what they leave to the pool is not known either.
    is_known = not problem and models[0].weights is not None
    stages = spec.target.pipeline_parallel
    return MemoryPrediction(
        weight_bytes=target_bytes,
        draft_bytes=sum(draft_bytes),
        kv_bytes=kv if is_known else None,
        host_tier_bytes=parse_bytes(spec.kv_cache.host_offload.size) if spec.kv_cache.host_offload else 0,
        working_bytes=ranks * working_bytes,
        process_bytes=process,
        total_bytes=fixed + kv if is_known else None,
        token_bytes=[sum(layer.token_bytes for layer in model.layers or ()) // stages for model in models],
        budget=None,
        problem=problem,
    )

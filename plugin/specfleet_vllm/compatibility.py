"""Checks that the installed vLLM still has the private parts that the plugin relies on.

It reads vLLM's source and imports none of it, since importing a model runner can claim a GPU.
"""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Reliance:
    """A class or function in one of vLLM's files, and the names that its code must still use."""

    file: str
    definition: str
    names: str


_SCHEDULER = "v1/core/sched/scheduler.py"
_SCHEDULING = (
    Reliance(
        _SCHEDULER, "Scheduler.__init__", "vllm_config kv_cache_config requests dynamic_sd_lookup hash_block_size"
    ),
    Reliance(_SCHEDULER, "Scheduler.schedule", "_update_after_schedule num_spec_tokens_to_schedule spec_token_ids"),
    Reliance(_SCHEDULER, "Scheduler._update_after_schedule", "scheduler_output num_computed_tokens"),
    Reliance(_SCHEDULER, "Scheduler.update_from_output", "scheduler_output sampled_token_ids"),
    Reliance("v1/outputs.py", "ModelRunnerOutput", "req_ids sampled_token_ids"),
    Reliance(_SCHEDULER, "Scheduler._free_request", "request"),
    Reliance(
        "v1/core/sched/async_scheduler.py",
        "AsyncScheduler._update_after_schedule",
        "num_spec_tokens_to_schedule spec_token_ids",
    ),
    Reliance(
        "v1/core/sched/output.py",
        "SchedulerOutput",
        "num_scheduled_tokens scheduled_spec_decode_tokens num_spec_tokens_to_schedule",
    ),
    Reliance(
        "v1/request.py",
        "Request",
        "request_id num_tokens num_output_tokens num_computed_tokens num_preemptions max_tokens block_hashes",
    ),
    Reliance("v1/kv_cache_interface.py", "KVCacheConfig", "num_blocks"),
    Reliance(
        "config/speculative.py",
        "SpeculativeConfig",
        "method draft_model_config num_speculative_tokens num_speculative_tokens_per_batch_size",
    ),
    Reliance("config/scheduler.py", "SchedulerConfig", "scheduler_cls async_scheduling max_num_batched_tokens"),
    Reliance("config/model.py", "ModelConfig", "is_hybrid is_attention_free get_sliding_window attention_chunk_size"),
    Reliance("config/cache.py", "CacheConfig", "sliding_window kv_offloading_size"),
    Reliance("config/parallel.py", "ParallelConfig", "decode_context_parallel_size prefill_context_parallel_size"),
    Reliance("config/vllm.py", "VllmConfig", "kv_transfer_config"),
    Reliance("utils/torch_utils.py", "async_tensor_h2d", "device"),
    Reliance("v1/worker/gpu_worker.py", "Worker", "model_runner"),
    Reliance("v1/worker/worker_base.py", "WorkerWrapperBase.init_worker", "worker_extension_cls"),
    Reliance("v1/worker/worker_base.py", "WorkerWrapperBase.execute_model", "scheduler_output worker"),
)
_RUNNER_V2 = (
    Reliance("v1/worker/gpu/model_runner.py", "GPUModelRunner.execute_model", "num_spec_tokens_to_schedule"),
    Reliance("v1/worker/gpu/model_runner.py", "GPUModelRunner.sample_tokens", "speculator propose req_states"),
    Reliance(
        "v1/worker/gpu/spec_decode/standalone_ar/speculator.py",
        "StandaloneARSpeculator.propose",
        "input_batch num_rejected last_sampled num_speculative_tokens draft_tokens",
    ),
    Reliance(
        "v1/worker/gpu/input_batch.py",
        "InputBatch",
        "req_ids num_reqs idx_mapping input_ids positions num_tokens num_scheduled_tokens query_start_loc"
        " query_start_loc_np seq_lens seq_lens_cpu_upper_bound decode_graph_eligible",
    ),
    Reliance("v1/worker/gpu/states.py", "RequestState", "all_token_ids"),
    Reliance("v1/worker/gpu/buffer_utils.py", "StagedWriteTensor", "gpu"),
)
_RUNNER_V1 = (
    Reliance(
        "v1/worker/gpu_model_runner.py",
        "GPUModelRunner.propose_draft_token_ids",
        "num_spec_tokens_to_schedule drafter propose input_batch req_ids token_ids_cpu",
    ),
    Reliance(
        "v1/spec_decode/llm_base_proposer.py",
        "SpecDecodeBaseProposer.propose",
        "num_speculative_tokens target_token_ids target_positions next_token_ids token_indices_to_sample"
        " common_attn_metadata num_rejected_tokens_gpu _last_draft_probs",
    ),
    Reliance(
        "v1/attention/backend.py",
        "CommonAttentionMetadata",
        "query_start_loc query_start_loc_cpu seq_lens seq_lens_cpu_upper_bound num_actual_tokens max_query_len"
        " _num_computed_tokens_cache _token_to_req_indices_cache",
    ),
)
RELIANCES = (*_SCHEDULING, *_RUNNER_V2, *_RUNNER_V1)

CAPTURE_RELIANCES = (
    Reliance("v1/engine/async_llm.py", "AsyncLLM", "vllm_config get_tokenizer"),
    Reliance("v1/engine/async_llm.py", "AsyncLLM.generate", "prompt sampling_params lora_request"),
    Reliance("entrypoints/openai/chat_completion/serving.py", "OpenAIServingChat", "engine_client generate"),
    Reliance("entrypoints/openai/completion/serving.py", "OpenAIServingCompletion", "engine_client generate"),
    Reliance("inputs/engine.py", "TokensInput", "type"),
    Reliance("outputs.py", "RequestOutput", "prompt_token_ids outputs"),
    Reliance("outputs.py", "CompletionOutput", "index token_ids finish_reason"),
    Reliance("sampling_params.py", "SamplingParams", "temperature output_kind"),
    Reliance("sampling_params.py", "RequestOutputKind", "DELTA"),
    Reliance("tokenizers/protocol.py", "TokenizerLike", "vocab_size convert_ids_to_tokens"),
    Reliance("config/speculative.py", "SpeculativeConfig", "method"),
)

_SERVING_MODELS = "entrypoints/openai/models/serving.py"
LORA_RELIANCES = (
    Reliance("lora/request.py", "LoRARequest", "lora_name lora_int_id lora_path"),
    Reliance("v1/engine/async_llm.py", "AsyncLLM", "add_lora remove_lora model_config"),
    Reliance("config/model.py", "ModelConfig", "get_hidden_size"),
    Reliance("v1/engine/output_processor.py", "RequestState.__init__", "lora_request"),
    Reliance(_SERVING_MODELS, "OpenAIServingModels", "lora_requests is_base_model model_name"),
    Reliance(_SERVING_MODELS, "OpenAIServingModels.show_available_models", "lora_name data"),
)

SCORING_RELIANCES = (
    Reliance(
        "v1/engine/async_llm.py",
        "AsyncLLM",
        "generate get_tokenizer get_supported_tasks reset_prefix_cache model_config logger_manager record",
    ),
    Reliance("config/model.py", "ModelConfig", "logprobs_mode skip_tokenizer_init is_encoder_decoder get_vocab_size"),
    Reliance("sampling_params.py", "SamplingParams", "prompt_logprobs detokenize"),
    Reliance("outputs.py", "RequestOutput", "prompt_logprobs"),
    Reliance("exceptions.py", "VLLMClientError", "VLLMError"),
)

_OUTPUTS = "v1/engine/output_processor.py"
USAGE_RELIANCES = (
    Reliance("v1/engine/async_llm.py", "AsyncLLM._add_request", "output_processor add_request"),
    Reliance(_OUTPUTS, "OutputProcessor.add_request", "request request_id request_states"),
    Reliance(_OUTPUTS, "RequestState.__init__", "request_id request_index prompt_len detokenizer"),
    Reliance("v1/engine/detokenizer.py", "IncrementalDetokenizer", "num_output_tokens"),
)

_RESPONSES = "entrypoints/openai/responses/serving.py"
TENANT_SCOPE_RELIANCES = (
    Reliance("v1/engine/async_llm.py", "AsyncLLM.add_request", "_add_request check_admission"),
    Reliance("v1/engine/async_llm.py", "AsyncLLM._add_request", "engine_core add_request_async"),
    Reliance("v1/engine/async_llm.py", "AsyncLLM.abort", "request_id internal"),
    Reliance("v1/engine/__init__.py", "EngineCoreRequest", "cache_salt trace_headers request_id external_req_id"),
    Reliance("v1/request.py", "Request.from_engine_core_request", "cache_salt trace_headers"),
    Reliance("v1/core/kv_cache_utils.py", "generate_block_hash_extra_keys", "cache_salt"),
    Reliance("entrypoints/generate/api_router.py", "init_generate_state", "openai_serving_responses"),
    Reliance(_RESPONSES, "OpenAIServingResponses.__init__", "response_store msg_store event_store background_tasks"),
)
_QUEUES = "v1/core/sched/request_queue.py"
TENANT_SCHEDULING_RELIANCES = (
    Reliance(_SCHEDULER, "Scheduler.__init__", "vllm_config kv_cache_config requests block_size"),
    Reliance(
        _SCHEDULER,
        "Scheduler.schedule",
        "running waiting kv_holding_waiting policy max_num_scheduled_tokens max_num_active_reqs current_step"
        " next_decode_eligible_step is_prefill_chunk spec_token_ids kv_cache_manager allocate_slots _preempt_request"
        " requires_kv_delivery _handle_blocked_waiting_request num_stale_output_tokens drop_stale_output lora_config"
        " max_loras lora_request lora_int_id num_scheduled_tokens enable_chunked_prefill",
    ),
    Reliance(_SCHEDULER, "Scheduler._preempt_request", "request timestamp drop_stale_output waiting prepend_request"),
    Reliance(_SCHEDULER, "Scheduler.add_request", "request"),
    Reliance(_SCHEDULER, "Scheduler._free_request", "request"),
    Reliance(_SCHEDULER, "Scheduler.update_from_output", "scheduler_output"),
    Reliance("v1/core/sched/async_scheduler.py", "AsyncScheduler", "Scheduler"),
    Reliance(_QUEUES, "create_request_queue", "SchedulingPolicy FCFS PRIORITY"),
    Reliance(_QUEUES, "RequestQueue", "add_request prepend_request remove_requests __iter__"),
    Reliance("v1/request.py", "Request", "request_id trace_headers priority arrival_time num_tokens status"),
    Reliance("v1/request.py", "RequestStatus", "RUNNING"),
    Reliance("v1/kv_cache_interface.py", "KVCacheConfig", "num_blocks"),
    Reliance("config/scheduler.py", "SchedulerConfig", "scheduler_cls async_scheduling"),
    Reliance("config/parallel.py", "ParallelConfig", "pipeline_parallel_size"),
    Reliance("engine/arg_utils.py", "EngineArgs", "create_engine_config"),
)


def check(package: Path) -> str | None:
    """Returns what has changed in the vLLM whose package is this folder, or None if the plugin can work with it."""
    has_runner_v1 = (package / _RUNNER_V1[0].file).exists()
    return first_change(package, RELIANCES if has_runner_v1 else (*_SCHEDULING, *_RUNNER_V2))


def first_change(package: Path, reliances: Iterable[Reliance]) -> str | None:
    """Like `check`, for the table of one feature, which may work whether or not K can change."""
    parse = cache(_parse)
    for reliance in reliances:
        definition = _find(parse(package / reliance.file), reliance.definition)
        if definition is None:
            return f"vllm/{reliance.file} no longer defines {reliance.definition}"
        missing = set(reliance.names.split()).difference(_names(definition))
        if missing:
            return f"{reliance.definition} in vllm/{reliance.file} no longer has {', '.join(sorted(missing))}"
    return None


def _parse(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes() if path.exists() else b"")


def _find(module: ast.Module, dotted_name: str) -> ast.AST | None:
    scope: ast.AST | None = module
    for name in dotted_name.split("."):
        scope = next((node for node in getattr(scope, "body", ()) if getattr(node, "name", None) == name), None)
    return scope


def _names(definition: ast.AST) -> Iterator[str | None]:
    """The variables, attributes, parameters and functions that a piece of code mentions."""
    for node in ast.walk(definition):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name):
                yield name
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name

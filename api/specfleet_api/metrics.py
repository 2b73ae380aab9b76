"""Metric names as they appear on `/metrics`. Each series of an engine has the label `model_name`."""

# Gauges
RUNNING = "vllm:num_requests_running"
WAITING = "vllm:num_requests_waiting"
KV_USAGE = "vllm:kv_cache_usage_perc"
CACHE_CONFIG = "vllm:cache_config_info"
KV_CAPACITY = "specfleet_kv_capacity_tokens"
TIER_USAGE = "specfleet_kv_tier_usage_ratio"
"""By `tier`: `device` is `KV_USAGE`, `cached` the pool's free pages that hold a prefix, `host` the host tier's own."""
HOST_CAPACITY = "specfleet_kv_host_capacity_tokens"
K = "specfleet_speculation_k"
LEVEL_COST = "specfleet_speculation_level_cost_ratio"
"""What one more level of draft adds to a step, as a share of a plain step. Absent without a draft model."""
POLICY = "specfleet_policy_info"
"""Always 1. Its labels are the `Policy` in force: `mode`, `k`, and `probe` and `lookup` as `true` or `false`."""
DRAFT = "specfleet_draft_info"
"""Always 1. Its labels `model`, `revision` and `quantization` name the draft in force. Absent without one."""
DRAFT_SWAP = "specfleet_draft_swap_info"
"""Like `DRAFT`, for a draft that is loading. One that has failed to load has the label `error`."""
DRAFT_POOL = "specfleet_draft_pool_info"
"""Always 1. Its label `workers` lists the draft workers that the engine has been given."""
DRAFT_WORKERS = "specfleet_draft_workers_connected"

# Counters
PROMPT_TOKENS = "vllm:prompt_tokens_total"
GENERATION_TOKENS = "vllm:generation_tokens_total"
REQUEST_SUCCESS = "vllm:request_success_total"
REFUSED = "specfleet_requests_refused_total"
"""Requests turned away because the queue was full."""
PREEMPTIONS = "vllm:num_preemptions_total"
PREFIX_QUERIES = "vllm:prefix_cache_queries_total"
PREFIX_HITS = "vllm:prefix_cache_hits_total"
SWAPPED_OUT = "specfleet_kv_swapped_out_pages_total"
SWAPPED_IN = "specfleet_kv_swapped_in_pages_total"
EVICTED_TOKENS = "specfleet_kv_evicted_tokens_total"
COMPACTION_SECONDS = "specfleet_kv_compaction_seconds_total"
DRAFTS = "vllm:spec_decode_num_drafts_total"
DRAFT_TOKENS = "vllm:spec_decode_num_draft_tokens_total"
ACCEPTED_TOKENS = "vllm:spec_decode_num_accepted_tokens_total"
ACCEPTED_PER_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
TRIALS = "specfleet_speculation_trials_total"
"""Positions that verification reached and for which the draft model had proposed a token."""
TRIALS_PER_POSITION = "specfleet_speculation_trials_per_pos_total"
"""Those trials by their `position` in the draft, from 0. A probe's are left out."""
HITS = "specfleet_speculation_hits_total"
"""Trials in which the draft model's first choice was right."""
DECODE_SECONDS = "specfleet_decode_seconds_total"
"""Time spent in steps that only decode."""
PLAIN_SECONDS = "specfleet_decode_plain_seconds_total"
"""What plain decoding would have taken for those steps' tokens, by the cost model.

The speed-up is PLAIN_SECONDS / DECODE_SECONDS.
"""
LATE_DRAFTS = "specfleet_draft_deadlines_missed_total"

# The gateway's metrics
HELD = "specfleet_gateway_held_requests"
OPEN = "specfleet_gateway_open_requests"
REPLICAS = "specfleet_gateway_replicas"
ENDED = "specfleet_gateway_requests_total"
RESUMED = "specfleet_gateway_resumed_total"

# A draft worker's metrics
WORKER_TARGETS = "specfleet_draft_worker_targets"
WORKER_SEQUENCES = "specfleet_draft_worker_sequences"
WORKER_KV_USAGE = "specfleet_draft_worker_kv_usage_ratio"
WORKER_SECONDS = "specfleet_draft_worker_busy_seconds_total"

# Histograms
TIME_TO_FIRST_TOKEN = "vllm:time_to_first_token_seconds"
INTER_TOKEN_LATENCY = "vllm:inter_token_latency_seconds"
TIME_PER_OUTPUT_TOKEN = "vllm:request_time_per_output_token_seconds"
E2E_LATENCY = "vllm:e2e_request_latency_seconds"
QUEUE_TIME = "vllm:request_queue_time_seconds"

# Objectives are set on 99th percentiles, so the buckets are close: a factor of 1.5 or less apart.
_STEPS = (1, 1.5, 2, 3, 4, 5, 7.5)
TOKEN_BUCKETS_S = [round(step * 10**power, 6) for power in range(-3, 1) for step in _STEPS]
REQUEST_BUCKETS_S = [round(step * 10**power, 6) for power in range(-2, 3) for step in _STEPS]

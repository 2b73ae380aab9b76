"""How to skip the draft model's pass, and how to make it compute earlier tokens, in each of vLLM's model runners.

A catch-up is the runner's own call of `propose`, with other tokens and K = 0. That call computes each request's tokens
and the one that follows them, so it is given the true next token, and writes only KV that is right.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

Arguments = Mapping[str, Any]
"""The arguments of a call of `propose`, by name."""


class Spans:
    """A span of positions for each request of a batch, laid out as a forward pass takes them."""

    def __init__(self, spans: Sequence[range]) -> None:
        self.lengths = np.array([len(span) for span in spans], dtype=np.int32)  # [requests]
        self.ends = np.array([span.stop for span in spans], dtype=np.int32)  # [requests]
        self.query_start = np.concatenate([[0], self.lengths.cumsum()]).astype(np.int32)  # [requests + 1]
        self.positions = np.concatenate([np.arange(span.start, span.stop) for span in spans])  # [tokens]
        self.rows = np.repeat(np.arange(len(spans)), self.lengths)  # [tokens]


class RunnerV2:
    """The model runner that GPUs use. Its requests' tokens are on the device."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self.draft = runner.speculator

    def no_drafts(self, arguments: Arguments) -> Any:
        return self.draft.draft_tokens[: arguments["input_batch"].num_reqs].fill_(-1)

    def catch_up_arguments(self, arguments: Arguments, by_request: Mapping[str, range]) -> Arguments:
        batch = arguments["input_batch"]
        spans = Spans([by_request[request_id] for request_id in batch.req_ids])
        to_device = partial(async_tensor_h2d, device=batch.input_ids.device)  # the host does not wait for the device
        positions = to_device(spans.positions)
        ends = to_device(spans.ends)
        slots = batch.idx_mapping.long()  # [requests], each one's row in the runner's state
        token_ids = self._runner.req_states.all_token_ids.gpu  # [max_requests, max_model_len]
        next_token_ids = arguments["last_sampled"].clone()  # [max_requests, 1]
        next_token_ids[slots, 0] = token_ids[slots, ends.clamp(max=token_ids.shape[1] - 1)].to(next_token_ids.dtype)
        earlier_batch = replace(
            batch,
            input_ids=token_ids[slots[to_device(spans.rows)], positions],
            positions=positions,
            num_tokens=len(spans.positions),
            num_scheduled_tokens=spans.lengths,
            query_start_loc=to_device(spans.query_start),
            query_start_loc_np=spans.query_start,
            seq_lens=ends,
            seq_lens_cpu_upper_bound=torch.tensor(spans.ends),
            decode_graph_eligible=False,
        )
        return {
            **arguments,
            "input_batch": earlier_batch,
            "last_sampled": next_token_ids,
            "num_rejected": torch.zeros_like(arguments["num_rejected"]),
            "num_speculative_tokens": 0,
        }


class RunnerV1:
    """The earlier model runner, which the CPU build uses. Its requests' tokens are on the host."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self.draft: Any = getattr(runner, "drafter", None)

    def no_drafts(self, arguments: Arguments) -> Any:
        self.draft._last_draft_probs = None
        next_token_ids = arguments["next_token_ids"]
        return next_token_ids.new_empty((len(next_token_ids), 0), dtype=torch.int64)

    def catch_up_arguments(self, arguments: Arguments, by_request: Mapping[str, range]) -> Arguments:
        batch = self._runner.input_batch
        spans = Spans([by_request[request_id] for request_id in batch.req_ids])
        to_device = partial(async_tensor_h2d, device=arguments["next_token_ids"].device)
        token_ids = batch.token_ids_cpu  # [max_requests, max_model_len]
        next_token_ids = token_ids[np.arange(len(spans.ends)), spans.ends.clip(max=token_ids.shape[1] - 1)]
        attention = replace(
            arguments["common_attn_metadata"],
            query_start_loc=to_device(spans.query_start),
            query_start_loc_cpu=torch.tensor(spans.query_start),
            seq_lens=to_device(spans.ends),
            seq_lens_cpu_upper_bound=torch.tensor(spans.ends),
            num_actual_tokens=len(spans.positions),
            max_query_len=int(spans.lengths.max()),
            _num_computed_tokens_cache=None,
            _token_to_req_indices_cache=None,
        )
        return {
            **arguments,
            "target_token_ids": to_device(token_ids[spans.rows, spans.positions].clip(min=0)),
            "target_positions": to_device(spans.positions),
            "next_token_ids": to_device(next_token_ids.clip(min=0)),
            "common_attn_metadata": attention,
            "token_indices_to_sample": None,
            "num_rejected_tokens_gpu": None,
            "num_speculative_tokens": 0,
        }

"""Refuses the parameters of OpenAI and vLLM that a route lacks, since ignoring one would give a misleading reply."""

import json
from collections.abc import Container
from typing import Any

from specfleet_api.generation import InvalidRequest

NeutralValues = dict[str, tuple[object, ...]]

NEUTRAL_VALUES: NeutralValues = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "web_search_options": (),
    "store": (False,),
    "response_format": ({"type": "text"},),
    # vLLM's additions, which its clients send to any compatible server.
    "prompt_logprobs": (),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "use_beam_search": (False,),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "add_special_tokens": (False,),
    "spaces_between_special_tokens": (True,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "documents": ([],),
    "prompt_embeds": (),
    "logits_processors": ([],),
    "structural_tag": (),
    "length_penalty": (1,),
    "truncation_side": (),
    "thinking_token_budget": (-1,),
    "include_reasoning": (True,),
    "logprob_token_ids": ([],),
    "repetition_detection": (),
    "stream_interval": (1,),
    "watermarking": (False,),
    "request_id": (),
    "session_id": (),
    "return_token_strs": (False,),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_weight_versions": (False,),
    "routed_experts_prompt_start": (0,),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "mm_payload": ("tensors",),
    "return_mm_kwargs": (True,),
    "kv_transfer_params": ({},),
    "ec_transfer_params": ({},),
    "vllm_xargs": ({},),
}
"""Known parameters, with the values that ask for nothing. A body without the field refuses any other value."""


def refuse_unsupported(data: dict[str, Any], fields: Container[str], neutral_values: NeutralValues) -> None:
    """Raises `InvalidRequest` for a known parameter that is not among the route's `fields` and is not neutral."""
    for param, neutrals in neutral_values.items():
        value = None if param in fields else data.get(param)
        if value is None or any(_json_equal(value, neutral) for neutral in neutrals):
            continue
        remedy = f" or send {json.dumps(neutrals[0])}" if neutrals else ""
        if param.startswith("guided_"):
            remedy = " and use structured_outputs"
        raise InvalidRequest(param, f"{param} is not supported; leave it out{remedy}")


def _json_equal(left: object, right: object) -> bool:
    # 0 == False in Python, but `logprobs: 0` asks for something and `logprobs: false` does not.
    return left == right and isinstance(left, bool) == isinstance(right, bool)

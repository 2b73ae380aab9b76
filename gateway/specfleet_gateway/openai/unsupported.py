"""Refuses the parameters of OpenAI and vLLM that a route lacks, since ignoring one would give a misleading reply."""

import json
from collections.abc import Container
from typing import Any

from specfleet_api.generation import InvalidRequest

NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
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
}
"""Known parameters, with the values that ask for nothing. A body without the field refuses any other value."""


def refuse_unsupported(data: dict[str, Any], fields: Container[str]) -> None:
    """Raises `InvalidRequest` for a known parameter that is not among the route's `fields` and is not neutral."""
    for param, neutrals in NEUTRAL_VALUES.items():
        value = None if param in fields else data.get(param)
        if value is None or any(_json_equal(value, neutral) for neutral in neutrals):
            continue
        remedy = f" or send {json.dumps(neutrals[0])}" if neutrals else ""
        raise InvalidRequest(param, f"{param} is not supported; leave it out{remedy}")


def _json_equal(left: object, right: object) -> bool:
    # 0 == False in Python, but `logprobs: 0` asks for something and `logprobs: false` does not.
    return left == right and isinstance(left, bool) == isinstance(right, bool)

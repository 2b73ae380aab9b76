"""The parameters of OpenAI and vLLM that a route lacks. To ignore one would answer another question than was asked."""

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
    for param, neutrals in NEUTRAL_VALUES.items():
        value = None if param in fields else data.get(param)
        # 0 == False in Python, but `logprobs: 0` asks for something.
        if value is None or any(value == n and isinstance(value, bool) == isinstance(n, bool) for n in neutrals):
            continue
        remedy = f" or send {json.dumps(neutrals[0])}" if neutrals else ""
        raise InvalidRequest(param, f"{param} is not supported; leave it out{remedy}")

"""A tiny checkpoint that thinks, calls tools and answers by a script.

Its layers add next to nothing, so each token follows from the one before. The chat template ends with a cue. It is
greedy by default, since where a schema forbids the script, all other tokens are about as likely as each other.
"""

import json
from itertools import pairwise
from pathlib import Path

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.support.tiny_models import SPECIALS, VOCAB, save_model

THOUGHT = "Let me look."
ANSWER = "Sunny, 21 degrees."
CITIES = ["Oslo", "Zurich"]
"""The model calls `weather` once for each."""
WEATHER_SCHEMA = {"type": "object", "properties": {"city": {"enum": CITIES}}, "required": ["city"]}

_END = SPECIALS[0]
_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": '
_CALLS = [_CALL + '"Os', 'lo"}}\n</tool_call>', "\n" + _CALL + '"Zu', 'rich"}}\n</tool_call>']
_SCRIPTS = [
    ["<|think|>", "<think>", "Let me ", "look.", "</think>", *_CALLS, _END],
    ["<|call|>", *_CALLS],
    ["<|answer|>", "Sunny,", " 21 ", "degrees.", _END],
    ["<|garble|>", _CALL + "Oslo", "?}}\n</tool_call>", _END],
]
_WORDS = list(dict.fromkeys(word for script in _SCRIPTS for word in script if word != _END))
NO_CALLS = {"logit_bias": {str(VOCAB + _WORDS.index(_CALLS[0])): -100}}
"""With these parameters, the model answers after its thought."""

_TEMPLATE = (
    "{% if tools %}<|start|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}{{ m.tool_call_id }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% set last = messages[-1] %}"
    "{% if last.content == '/garble' %}<|garble|>"
    "{% elif last.role == 'tool' %}<|answer|>"
    "{% elif enable_thinking is true or (tools and enable_thinking is not false) %}<|think|>"
    "{% elif tools %}<|call|>"
    "{% else %}<|answer|>{% endif %}{% endif %}"
)
"""With tools, the model thinks and calls them. Without, or after their results, it answers."""
_HIDDEN_SIZE = 384


def save_scripted_model(folder):
    folder = Path(save_model(folder, vocab_size=VOCAB + len(_WORDS), hidden_size=_HIDDEN_SIZE, num_attention_heads=6))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(_WORDS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0}))

    weights = {name: weight * 1e-4 for name, weight in load_file(folder / "model.safetensors").items()}
    weights["model.embed_tokens.weight"].fill_diagonal_(1)
    weights["model.norm.weight"].fill_(1)
    head = weights["lm_head.weight"]  # [next token, last token]
    token = tokenizer.token_to_id
    head[token(_END)] = 0.5
    head[token("Sunny,"), token("</think>")] = 1.5
    for script in _SCRIPTS:
        for last, following in pairwise(script):
            head[token(following), token(last)] = 2.5
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)

"""Llama 3: the reply is `{"name": "f", "parameters": {...}}`."""

from specfleet_api.reply_formats.base import ObjectCalls

CALLS = ObjectCalls(name="llama3", bare=True, end_tokens=("<|eom_id|>",))

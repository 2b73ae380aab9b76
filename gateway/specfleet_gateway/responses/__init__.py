"""OpenAI's Responses API, without its state, as a translation of chat completions."""

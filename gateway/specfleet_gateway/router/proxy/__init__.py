"""The gateway for vLLM: an HTTP proxy that passes requests and replies on as they are."""

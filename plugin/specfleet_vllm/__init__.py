"""Makes a stock vLLM choose its draft length while it serves.

It runs inside vLLM's own image, so it imports only the standard library and what that image holds. With
`--capture`, or a model at a URL, it also imports `specfleet_store`.
"""

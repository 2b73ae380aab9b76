"""Makes a stock vLLM choose its draft length while it serves.

It runs inside vLLM's own image, so it imports only the standard library, what that image holds, and `specfleet_store`,
which is mounted with it.
"""

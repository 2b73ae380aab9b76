"""The OpenAI and gRPC front ends, which serve any `Generator`, and the router that makes a fleet into one.

An engine's process puts the front ends before its engine. A gateway's process puts them before the router, or
for vLLM runs the HTTP proxy in `router.proxy`.
"""

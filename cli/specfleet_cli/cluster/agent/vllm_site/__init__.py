"""The folder that the agent adds to a vLLM pod's PYTHONPATH, so that Python runs its `sitecustomize` at start."""

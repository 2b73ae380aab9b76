"""What the operator knows about the inference server in a pod: how to start it, read its metrics and control it."""

"""What the operator knows about each inference server that it can run."""

"""Carries a decision out: writes the rendered objects to the cluster, and configures the running engines."""

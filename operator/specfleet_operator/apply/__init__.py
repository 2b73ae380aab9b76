"""Writes the rendered objects to the cluster."""

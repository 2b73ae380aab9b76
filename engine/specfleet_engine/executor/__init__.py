"""Runs a model's forward passes, on one device or on every tensor-parallel rank."""

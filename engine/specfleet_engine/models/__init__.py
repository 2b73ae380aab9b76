"""Checkpoints and forward passes."""

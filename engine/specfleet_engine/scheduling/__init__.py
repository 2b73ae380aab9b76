"""Sequences, and the scheduler that gives them tokens and KV pages in each step."""

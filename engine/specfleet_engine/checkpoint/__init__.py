"""Finds a model's files, and reads tensors from them."""

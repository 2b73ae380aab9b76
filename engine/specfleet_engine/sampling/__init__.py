"""Logits processors, grammars and log probabilities."""

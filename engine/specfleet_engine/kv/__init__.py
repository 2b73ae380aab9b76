"""Paged KV memory."""

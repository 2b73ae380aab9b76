"""Splits a reply's text into its thought, its answer and its tool calls, wherever the chunks are cut."""

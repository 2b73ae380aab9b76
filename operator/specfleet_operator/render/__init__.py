"""Builds the objects that a resource owns. Nothing here does I/O."""

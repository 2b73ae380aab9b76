"""The `specfleet` command."""

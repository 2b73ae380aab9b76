"""The `specfleet draft` server."""

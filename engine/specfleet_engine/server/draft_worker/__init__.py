"""The `specfleet draft` server, and an engine's client for it."""

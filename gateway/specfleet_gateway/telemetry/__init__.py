"""Request logs and traces."""

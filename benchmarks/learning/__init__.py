"""A fleet that learns a better draft from its own traffic."""

"""Refuses a spec that would give its author more than a restricted pod."""

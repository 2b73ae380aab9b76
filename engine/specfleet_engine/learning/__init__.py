"""Trains a better draft on captured replies, and looks after the store that holds both."""

"""Loads what one rank holds: opens the models, plans memory, and reads the weights."""

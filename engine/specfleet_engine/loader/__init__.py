"""Loads what one rank holds. `rank.py` is the entry: it opens the models, plans memory, and loads the weights."""

"""The part of a step's bookkeeping that loops over nodes and rows, in C. Every back end uses it."""

"""Communication between tensor-parallel ranks."""

"""Small helpers that several packages share: quantities, JSON, lines and the heap."""

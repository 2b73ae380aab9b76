"""Small helpers that several packages share: quantities, JSON and the heap."""

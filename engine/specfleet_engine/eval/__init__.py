"""Measures what lossy settings cost in quality."""

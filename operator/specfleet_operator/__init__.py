"""The operator: observe, decide, render, apply."""

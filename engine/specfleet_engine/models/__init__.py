"""Model configurations and forward passes. To add a model family, see `registry.py`."""

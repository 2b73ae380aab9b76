"""Measures the host's part of a step on the cuda back end, against a real GPU or one that is modelled."""

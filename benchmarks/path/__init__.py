"""Benchmarks of the data path: the gateway, its routing, the draft pool, and how costs grow with a job."""

"""Drafting on a pool of draft workers: the protocol, the proposer and the worker."""

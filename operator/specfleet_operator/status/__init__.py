"""Builds and writes a resource's status and Events."""

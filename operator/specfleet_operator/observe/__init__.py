"""Reads a resource's children, pods and metrics into one snapshot."""

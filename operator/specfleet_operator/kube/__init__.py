"""The Kubernetes client, and the names of the objects that a resource owns."""

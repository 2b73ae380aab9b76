"""The Kubernetes client, the cached resource, and the names and labels of the objects that a resource owns."""

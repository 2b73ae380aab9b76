"""A Kubernetes cluster made of local processes: the real control plane, and a node agent in place of the kubelet."""

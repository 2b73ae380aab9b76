"""What the operator and the gateway both need from Kubernetes."""

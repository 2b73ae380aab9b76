"""The node agent: a stand-in for the kubelet that runs each pod's command as a local process."""

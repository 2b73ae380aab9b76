"""The Kubernetes operator.

Each pass over a resource (`controller/reconcile.py`) goes through the folders in this order: `observe`, `policy`,
`validation`, `render`, `apply` and `status`.
"""

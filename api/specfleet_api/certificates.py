"""What the operator and an endpoint's pods agree on about a TLS Secret."""

import hashlib

CERTIFICATE_KEY = "tls.crt"
PRIVATE_KEY_KEY = "tls.key"
"""The two keys of a Secret of the type kubernetes.io/tls."""
AUTHORITY_KEY = "ca.crt"


def pair_digest(certificate: bytes, private_key: bytes) -> str:
    """Identifies a pair of files, sound or not, so that a pod can say which pair it has been given."""
    return hashlib.sha256(certificate + b"\0" + private_key).hexdigest()[:16]

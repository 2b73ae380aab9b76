"""The `s3://` and `oci://` names of models. The patterns also serve in the CRD's rules, so RE2 must read them."""

import re
from typing import NamedTuple

ANY_URL = r"[A-Za-z][-+.A-Za-z0-9]*://"
S3_URL = r"s3://([a-z0-9][-.a-z0-9]{1,61}[a-z0-9])(/.*)?"
OCI_URL = (
    r"oci://([A-Za-z0-9][-.A-Za-z0-9]*(?::[0-9]{1,5})?)((?:/[a-z0-9][-._a-z0-9]*)+)"
    r"(?::(\w[-.\w]{0,127}))?(?:@(sha256:[0-9a-f]{64}))?"
)
URL_MESSAGE = (
    "a model's URL must be s3://BUCKET/PREFIX, oci://REGISTRY/REPOSITORY:TAG or"
    " oci://REGISTRY/REPOSITORY@sha256:DIGEST, with the bucket or repository in lower case; no other scheme works"
)
REVISION_MESSAGE = (
    "a model at an s3:// or oci:// URL has no revision; leave that out, and put the version in the prefix, the"
    " tag or the digest"
)


class S3Url(NamedTuple):
    bucket: str
    path: str
    """A folder or a GGUF file, with no slash at either end."""


class OciUrl(NamedTuple):
    registry: str
    repository: str
    reference: str
    """The digest if the URL has one, and otherwise its tag."""


def is_url(model: str) -> bool:
    """Whether the name has a scheme, which need not be a known one."""
    return re.match(ANY_URL, model) is not None


def parse_url(url: str) -> S3Url | OciUrl | None:
    """Returns None for an unknown scheme or a malformed URL."""
    s3 = re.fullmatch(S3_URL, url, re.ASCII)
    if s3:
        return S3Url(s3[1], (s3[2] or "").strip("/"))
    oci = re.fullmatch(OCI_URL, url, re.ASCII)
    return OciUrl(oci[1], oci[2].removeprefix("/"), oci[4] or oci[3] or "latest") if oci else None


def url_problem(model: str, revision: str | None) -> str | None:
    """Says why a model cannot be named so. A hub id or a folder has no such problem."""
    if not is_url(model):
        return None
    if parse_url(model) is None:
        return URL_MESSAGE
    return REVISION_MESSAGE if revision else None

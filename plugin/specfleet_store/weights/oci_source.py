"""A model in an OCI registry."""

import hashlib
import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

from specfleet_store.weights.errors import Corrupt, FetchError
from specfleet_store.weights.http import check_range, pieces, range_header, small_body
from specfleet_store.weights.oci_client import OciClient
from specfleet_store.weights.oci_layers import DIGEST, layer_blobs
from specfleet_store.weights.source import Blob
from specfleet_store.weights.url import OciUrl

_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)


class OciSource:
    """Implements `Source`."""

    is_atomic = True

    def __init__(self, url: OciUrl) -> None:
        self._client = OciClient(url)
        self.repository = f"oci://{self._client.host}/{self._client.repository}"
        self.reference = url.reference

    def blobs(self) -> list[Blob]:
        try:
            manifest = self._manifest(self.reference)
            if "manifests" in manifest:
                manifest = self._manifest(_choose_image(manifest["manifests"]))
            return layer_blobs(manifest)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise FetchError(f"{self._client.host} has sent no manifest of an OCI artifact or image") from None

    def read(self, blob: Blob, start: int, end: int) -> Generator[bytes, None, None]:
        headers = {"Range": range_header(start, end)}
        with self._client.get(f"blobs/{blob.version}", headers, f"blob of {blob}") as response:
            check_range(response.status_code, start, end, blob.size_bytes)
            yield from pieces(response)

    def verify(self, blob: Blob, file: Path) -> None:
        algorithm = blob.version.partition(":")[0]
        with file.open("rb") as stream:
            found = f"{algorithm}:{hashlib.file_digest(stream, algorithm).hexdigest()}"
        if found != blob.version:
            raise Corrupt(f"{blob} does not match its digest: it has {found:.19}, not {blob.version:.19}")

    def _manifest(self, reference: str) -> dict[str, Any]:
        algorithm, is_digest, expected = reference.partition(":")
        what = f"manifest {reference:.19}" if is_digest else f"tag {reference}"
        body = small_body(self._client.get(f"manifests/{reference}", {"Accept": ", ".join(_MANIFEST_TYPES)}, what))
        if is_digest and hashlib.new(algorithm, body).hexdigest() != expected:
            raise Corrupt(f"the {what} does not match its digest; push the model again")
        return dict(json.loads(body))


def _choose_image(entries: list[dict[str, Any]]) -> str:
    """Returns the digest of an index's first image. Weights are the same on every platform."""
    images = [entry for entry in entries if entry.get("platform", {}).get("os") != "unknown"]  # That is an attestation.
    digest: str = images[0]["digest"]
    if not DIGEST.fullmatch(digest):
        raise ValueError("an image needs a digest")
    return digest

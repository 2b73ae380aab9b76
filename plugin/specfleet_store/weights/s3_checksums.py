"""Checks a file against what S3 knows of its object: a checksum that came with the upload, or else the ETag.

For an upload in N parts, either is the digest of the parts' digests, followed by `-N`. Only a CRC may be of the whole.
"""

import base64
import hashlib
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

_ALGORITHMS = ("sha256", "sha1", "crc32")
"""S3 also has CRC32C and CRC64NVME, which Python lacks."""
_READ_BYTES = 2**20
_PARTS = r"(?:-([1-9][0-9]{0,4}))?"
_ETAG = re.compile(rf'"?([0-9a-f]{{32}}){_PARTS}"?')
_CHECKSUM = re.compile(r"((?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)" + _PARTS)


class Checksum(NamedTuple):
    label: str
    algorithm: str
    digest: bytes
    parts: int
    """0 if it is of the whole object."""

    def matches(self, file: Path, part_sizes: Sequence[int]) -> bool:
        with file.open("rb") as stream:
            digests = [_digest(self.algorithm, _read(stream, size_bytes)) for size_bytes in part_sizes]
        return self.digest == (_digest(self.algorithm, iter(digests)) if self.parts else digests[0])


def find_checksums(headers: Mapping[str, str]) -> list[Checksum]:
    """Returns those in an object's headers that can be computed, the best first. A sound file matches at least one."""
    etag = _ETAG.fullmatch(headers.get("etag", "").lower())
    etag_parts = int(etag[2] or 0) if etag else 0
    found: list[Checksum] = []
    for algorithm in _ALGORITHMS:
        value = _CHECKSUM.fullmatch(headers.get(f"x-amz-checksum-{algorithm}", ""))
        if value:
            label = f"{algorithm.upper()} checksum"
            # Without a count it should be of the whole, but some servers leave the count out.
            counts = [int(value[2])] if value[2] else sorted({0, etag_parts})
            found += (Checksum(label, algorithm, base64.b64decode(value[1]), parts) for parts in counts)
    if etag and _has_md5_etag(headers):
        found.append(Checksum("ETag", "md5", bytes.fromhex(etag[1]), etag_parts))
    return found


def _has_md5_etag(headers: Mapping[str, str]) -> bool:
    """Encryption leaves an ETag opaque. AWS makes an exception for its own keys, which it uses by default."""
    if (
        "x-amz-server-side-encryption-customer-algorithm" in headers
        or headers.get("x-amz-storage-class") == "EXPRESS_ONEZONE"
    ):
        return False
    encryption = headers.get("x-amz-server-side-encryption")
    return encryption is None or (encryption == "AES256" and headers.get("server") == "AmazonS3")


def _read(stream: BinaryIO, size_bytes: int) -> Iterator[bytes]:
    for start in range(0, size_bytes, _READ_BYTES):
        yield stream.read(min(_READ_BYTES, size_bytes - start))


def _digest(algorithm: str, pieces: Iterator[bytes]) -> bytes:
    if algorithm == "crc32":
        crc = 0
        for piece in pieces:
            crc = zlib.crc32(piece, crc)
        return crc.to_bytes(4, "big")
    digest = hashlib.new(algorithm, usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return digest.digest()

"""A port's certificate, which follows its files as they are renewed."""

import asyncio
import logging
import ssl
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge

from specfleet_api import metrics
from specfleet_api.certificates import pair_digest
from specfleet_api.settings import StartupError

log = logging.getLogger(__name__)

_POLL_S = 1


class ReloadingCertificate:
    """Gives each new connection the last pair of files that was sound. Open connections keep theirs.

    It raises `StartupError` if the first pair is not sound.
    """

    def __init__(self, certificate: Path | str, private_key: Path | str, registry: CollectorRegistry) -> None:
        self._files = (Path(certificate), Path(private_key))
        self._info = Gauge(
            metrics.ENDPOINT_CERTIFICATE, "The pair of files last read.", ["digest", "problem"], registry=registry
        )
        try:
            self._digest = self._read_digest()
            self._current = self._load()
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot use the certificate {certificate}: {_problem(error)}") from error
        self._info.labels(self._digest, "").set(1)
        self.context = self._current
        """For the listener. OpenSSL calls its callback in every handshake, whether or not the client names a host."""
        self.context.sni_callback = self._use_current

    async def run(self) -> None:
        """Runs until it is cancelled. It polls, since a kubelet swaps a link above the files and touches neither."""
        while True:
            await asyncio.sleep(_POLL_S)
            self.refresh()

    def refresh(self) -> None:
        digest = ""
        problem = ""
        try:
            digest = self._read_digest()
            if digest != self._digest:
                self._current = self._load()
                log.info("serving a new certificate")
        except (OSError, ValueError) as error:
            problem = _problem(error)
        if digest == self._digest:
            return
        if problem:
            log.warning("keeping the last good certificate: %s", problem)
        self._digest = digest
        self._info.clear()
        self._info.labels(digest, problem).set(1)

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, _host: str | None, _: object) -> None:
        connection.context = self._current

    def _read_digest(self) -> str:
        return pair_digest(*(file.read_bytes() for file in self._files))

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_alpn_protocols(["http/1.1"])
        context.load_cert_chain(*self._files, password=_no_password)
        return context


def _no_password() -> str:
    """Without this, OpenSSL would ask on the terminal."""
    raise ValueError("the private key is encrypted")


def _problem(error: OSError | ValueError) -> str:
    if not isinstance(error, ssl.SSLError):
        return str(error)
    if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return "the private key is not the certificate's"
    if error.reason in (None, "PEM_LIB"):
        return "the certificate or its private key is not in PEM format"
    return f"OpenSSL refuses the pair: {error.reason}"

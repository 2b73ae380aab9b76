"""A port with TLS, whose certificate is renewed while it serves."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from prometheus_client import CollectorRegistry

from specfleet_api.settings import StartupError
from specfleet_gateway.server.http_server import HttpServer
from specfleet_gateway.server.listeners import bind
from specfleet_gateway.server.port_limits import PortLimits
from specfleet_gateway.server.tls import ReloadingCertificate
from tests.support.certificates import Authority, Pair

AUTHORITY = Authority()
REQUEST = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n"


class Port:
    """Serves a reply whose second half waits for `may_finish`."""

    def __init__(self, folder, pair):
        self.files = (folder / "tls.crt", folder / "tls.key")
        self.write(pair)
        self.registry = CollectorRegistry()
        self.certificate = ReloadingCertificate(*self.files, self.registry)
        self.may_finish = asyncio.Event()

    def write(self, pair):
        for file, text in zip(self.files, (pair.certificate, pair.key), strict=True):
            file.write_bytes(text.encode())

    def renew(self, pair):
        self.write(pair)
        self.certificate.refresh()

    @property
    def problems(self):
        return [sample.labels["problem"] for family in self.registry.collect() for sample in family.samples]

    @asynccontextmanager
    async def serving(self, **limits):
        listener = bind("127.0.0.1", 0, "--port")
        self.number = listener.getsockname()[1]
        server = HttpServer(self._app, listener, PortLimits(**limits), tls=self.certificate.context)
        server.start()
        try:
            yield self
        finally:
            self.may_finish.set()
            await server.close()

    async def connect(self, host="127.0.0.1"):
        context = AUTHORITY.client_context()
        return await asyncio.open_connection("127.0.0.1", self.number, ssl=context, server_hostname=host)

    async def served_certificate(self, host="127.0.0.1"):
        _, writer = await self.connect(host)
        served = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        writer.close()
        return served

    async def _app(self, scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"first", "more_body": True})
        await self.may_finish.wait()
        await send({"type": "http.response.body", "body": b"last"})


def encrypted(pair):
    key = serialization.load_pem_private_key(pair.key.encode(), None)
    locked = serialization.BestAvailableEncryption(b"password")
    text = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked).decode()
    return Pair(pair.certificate, text)


async def test_a_renewal_reaches_new_connections_and_cuts_no_stream(tmp_path):
    first = AUTHORITY.issue()
    second = AUTHORITY.issue(key=rsa.generate_private_key(65537, 2048))
    async with Port(tmp_path, first).serving() as port:
        assert await port.served_certificate() == first.der
        reader, writer = await port.connect()
        writer.write(REQUEST)
        await reader.readuntil(b"first")
        port.renew(second)
        # A client that dials an IP address names no host in its handshake.
        assert await port.served_certificate() == await port.served_certificate("localhost") == second.der
        port.may_finish.set()
        await reader.readuntil(b"last")
        writer.close()


async def test_a_bad_pair_leaves_the_last_good_one_serving(tmp_path):
    good = AUTHORITY.issue()
    other = AUTHORITY.issue()
    bad_pairs = {
        Pair(other.certificate, good.key): "the private key is not the certificate's",
        Pair(other.certificate[:200], other.key): "not in PEM format",
        Pair("", ""): "not in PEM format",
        encrypted(other): "the private key is encrypted",
    }
    async with Port(tmp_path, good).serving() as port:
        for pair, problem in bad_pairs.items():
            port.renew(pair)
            assert problem in port.problems[0]
            assert await port.served_certificate() == good.der
        port.files[1].unlink()
        port.certificate.refresh()
        assert "No such file" in port.problems[0]
        port.renew(Pair(*("\ufeff" + text.replace("\n", "\r\n") for text in (other.certificate, other.key))))
        assert port.problems == [""]
        assert await port.served_certificate() == other.der


def test_a_bad_first_pair_is_an_error_at_start(tmp_path):
    with pytest.raises(StartupError, match=r"tls\.crt: the private key is not the certificate's"):
        Port(tmp_path, Pair(AUTHORITY.issue().certificate, AUTHORITY.issue().key))


async def test_connections_that_never_shake_hands_make_room_for_others(tmp_path):
    async with Port(tmp_path, AUTHORITY.issue()).serving(http_connections=40, header_s=3600) as port:
        silent = [await asyncio.open_connection("127.0.0.1", port.number) for _ in range(50)]
        with suppress(ConnectionResetError):
            assert await silent[0][0].read() == b""
        reader, writer = await port.connect()
        writer.write(REQUEST)
        await reader.readuntil(b"first")
        for _, each in (*silent, (reader, writer)):
            each.close()

"""A certificate authority for tests, which issues what cert-manager would put into a Secret."""

import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Pair:
    certificate: str
    key: str

    @property
    def der(self):
        return ssl.PEM_cert_to_DER_cert(self.certificate)


class Authority:
    def __init__(self):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string("CN=test-authority")
        builder = self._builder(self._name, self._key).add_extension(x509.BasicConstraints(True, None), critical=True)
        signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
        self.certificate = self._sign(builder.add_extension(signs_certificates, critical=True))

    def issue(self, *addresses, key=None):
        """A pair for `localhost`, 127.0.0.1 and these IP addresses."""
        key = key or ec.generate_private_key(ec.SECP256R1())
        names = [x509.DNSName("localhost"), *(x509.IPAddress(ip_address(each)) for each in ("127.0.0.1", *addresses))]
        builder = self._builder(x509.Name.from_rfc4514_string("CN=test-server"), key)
        certificate = self._sign(builder.add_extension(x509.SubjectAlternativeName(names), critical=False))
        private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return Pair(certificate, private.decode())

    def client_context(self):
        return ssl.create_default_context(cadata=self.certificate)

    def _builder(self, subject, key):
        now = datetime.now(UTC)
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=1))
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )

    def _sign(self, builder):
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM).decode()

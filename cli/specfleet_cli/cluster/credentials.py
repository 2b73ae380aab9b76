"""Certificates and kubeconfigs."""

import base64
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from specfleet_cli.cluster.layout import Layout, write_private

LOOPBACK = "127.0.0.1"
_Issuer = tuple[x509.Name, ec.EllipticCurvePrivateKey]


def write_pki(folder: Path) -> None:
    # etcd has an authority of its own, so that no certificate made for the API server opens it.
    _issue(folder, "etcd", "CN=etcd", _issue(folder, "etcd-ca", "CN=specfleet-etcd-ca"))
    authority = _issue(folder, "ca", "CN=specfleet-ca")
    _issue(folder, "server", "CN=specfleet-server", authority)
    _issue(folder, "admin", "CN=specfleet-admin,O=system:masters", authority)
    _write_key(folder / "service-accounts.key")


def _write_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    write_private(path, pem.decode())
    return key


def _issue(folder: Path, name: str, subject: str, issuer: _Issuer | None = None) -> _Issuer:
    """Writes a key and its certificate. Without an issuer, it is an authority."""
    key, holder = _write_key(folder / f"{name}.key"), x509.Name.from_rfc4514_string(subject)
    signer, signing_key = issuer or (holder, key)
    now, is_authority = datetime.now(UTC), issuer is None
    usage = x509.KeyUsage(
        True, False, False, False, False, is_authority, False, False, False
    )  # sign data, certificates
    builder = (
        x509.CertificateBuilder()
        .subject_name(holder)
        .issuer_name(signer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()), critical=False)
    )
    if not is_authority:
        purposes = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        names = x509.SubjectAlternativeName([x509.IPAddress(ip_address(LOOPBACK))])
        builder = builder.add_extension(purposes, critical=False).add_extension(names, critical=False)
    pem = builder.sign(signing_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    write_private(folder / f"{name}.crt", pem.decode())
    return holder, key


def _embedded(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


def kubeconfig(layout: Layout, server: str, user: dict[str, str], namespace: str = "default") -> str:
    name = "specfleet"
    cluster = {"server": server, "certificate-authority-data": _embedded(layout.pki / "ca.crt")}
    return yaml.safe_dump(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
            "current-context": name,
        }
    )


def write_admin_kubeconfig(layout: Layout, server: str) -> None:
    user = {
        "client-certificate-data": _embedded(layout.pki / "admin.crt"),
        "client-key-data": _embedded(layout.pki / "admin.key"),
    }
    write_private(layout.kubeconfig, kubeconfig(layout, server, user))


def server_url(layout: Layout) -> str:
    return str(yaml.safe_load(layout.kubeconfig.read_bytes())["clusters"][0]["cluster"]["server"])


def admin_tls(layout: Layout) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=layout.pki / "ca.crt")
    context.load_cert_chain(layout.pki / "admin.crt", layout.pki / "admin.key")
    return context

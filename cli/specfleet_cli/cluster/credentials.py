"""The cluster's certificates and kubeconfigs, and the administrator's connection to the API server."""

import base64
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import httpx
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from specfleet_cli.cluster.paths import ClusterPaths, write_private

LOOPBACK = "127.0.0.1"
_Issuer = tuple[x509.Name, ec.EllipticCurvePrivateKey]
"""A certificate authority: its name and its signing key."""


def write_pki(folder: Path) -> None:
    """Writes all the keys and certificates of a new cluster."""
    # etcd has an authority of its own, so that no certificate made for the API server opens it.
    etcd_authority = _issue(folder, "etcd-ca", "CN=specfleet-etcd-ca")
    _issue(folder, "etcd", "CN=etcd", etcd_authority)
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
    """Writes NAME.key and NAME.crt. Without an issuer, the certificate is a self-signed authority."""
    key = _write_key(folder / f"{name}.key")
    subject_name = x509.Name.from_rfc4514_string(subject)
    issuer_name, signing_key = issuer or (subject_name, key)
    is_authority = issuer is None
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject_name)
        .issuer_name(issuer_name)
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
    return subject_name, key


def _as_base64(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


def kubeconfig(layout: ClusterPaths, server: str, user: dict[str, str], namespace: str = "default") -> str:
    """Returns the text of a kubeconfig for this cluster. `user` holds the credentials."""
    name = "specfleet"
    cluster = {"server": server, "certificate-authority-data": _as_base64(layout.pki / "ca.crt")}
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


def write_admin_kubeconfig(layout: ClusterPaths, server: str) -> None:
    user = {
        "client-certificate-data": _as_base64(layout.pki / "admin.crt"),
        "client-key-data": _as_base64(layout.pki / "admin.key"),
    }
    write_private(layout.kubeconfig, kubeconfig(layout, server, user))


def server_url(layout: ClusterPaths) -> str:
    """The URL of a running cluster's API server."""
    return str(yaml.safe_load(layout.kubeconfig.read_bytes())["clusters"][0]["cluster"]["server"])


def admin_tls(layout: ClusterPaths) -> ssl.SSLContext:
    """A TLS context that trusts only the cluster's authority, and presents the administrator's certificate."""
    context = ssl.create_default_context(cafile=layout.pki / "ca.crt")
    context.load_cert_chain(layout.pki / "admin.crt", layout.pki / "admin.key")
    return context


def admin_client(layout: ClusterPaths) -> httpx.Client:
    """A client of the API server with the administrator's rights, for polling: each run of kubectl costs far more."""
    return httpx.Client(base_url=server_url(layout), verify=admin_tls(layout), trust_env=False, timeout=30)

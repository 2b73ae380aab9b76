"""Real stores of models on loopback, and the real clients that fill them. A test that uses them is marked `slow`.

They are MinIO and ORAS from conda-forge, and the registry from Debian. Unlike rclone, MinIO has checksums, ETags for
uploads in parts, and encryption.
"""

import base64
import json
import os
import secrets
import subprocess
from pathlib import Path

import boto3
import httpx
from botocore.config import Config

from specfleet_cli.cluster.debian import unpack
from specfleet_cli.cluster.ports import free_ports
from specfleet_cli.cluster.tools import cached
from tests.support.s3 import client_environment, conda_programs
from tests.support.waiting import eventually

USER = "test-user"
PASSWORD = "test-password"
_PASSWORD_BCRYPT = "$2b$04$MtAYtSx9wc34ZXi.8i4ZquoSNufBnICNOvYzybtwG/I/L5y0IIXdK"
KMS_KEY = "test-kms-key"


def programs():
    """The path of each program, by its name. Needs the network only the first time."""
    conda = conda_programs("model-stores", ("minio-server >=2025", "oras >=1.2,<2"))
    debian = cached("registry", 1, lambda prefix: unpack(["docker-registry"], prefix, print))
    return {"minio": conda / "minio", "oras": conda / "oras", "registry": debian / "usr/bin/docker-registry"}


def docker_config(host, password=PASSWORD):
    """What `kubectl create secret docker-registry` stores."""
    entry = {"username": USER, "password": password, "auth": base64.b64encode(f"{USER}:{password}".encode()).decode()}
    return json.dumps({"auths": {host: entry}})


class _Server:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        [port] = free_ports(1)
        self.host = f"127.0.0.1:{port}"

    def _start(self, command, env, health_url, verify=True):
        log = self.folder / "server.log"
        with log.open("w") as file:
            self._process = subprocess.Popen(command, env=env | {"HOME": str(self.folder)}, stdout=file, stderr=file)

        def answers():
            assert self._process.poll() is None, log.read_text()
            try:
                return httpx.get(health_url, verify=verify, trust_env=False).is_success
            except httpx.TransportError:
                return False

        try:
            eventually(answers)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()


class Minio(_Server):
    """Listens once entered. `environment` is what a client needs, and `client` is boto3's."""

    def __enter__(self):
        endpoint = f"http://{self.host}"
        self.environment = client_environment(endpoint)
        keys = [self.environment[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
        env = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), keys, strict=True))
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on"}
        env["MINIO_KMS_SECRET_KEY"] = f"{KMS_KEY}:{base64.b64encode(bytes(range(32))).decode()}"
        command = [programs()["minio"], "server", f"--address={self.host}", self.folder / "data"]
        self._start(command, env, f"{endpoint}/minio/health/cluster")
        config = Config(proxies={}, request_checksum_calculation="when_required")
        self.client = boto3.Session(*keys, region_name="us-east-1").client("s3", endpoint_url=endpoint, config=config)
        return self

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(4)}"
        self.client.create_bucket(Bucket=name)
        return name

    def upload(self, folder, url=None):
        """Does what `aws s3 sync` does, by default into a new bucket. Returns the URL."""
        url = url or f"s3://{self.new_bucket()}/models/chat"
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.client.upload_file(str(path), bucket, f"{prefix}/{path.relative_to(folder)}")
        return url


class Registry(_Server):
    """Listens once entered, and asks for `USER` and `PASSWORD`. `settings` replace parts of its configuration."""

    def __init__(self, folder, authority=None, **settings):
        """With an `Authority`, it serves TLS."""
        super().__init__(folder)
        self._authority = authority
        self._settings = settings

    def __enter__(self):
        (self.folder / "htpasswd").write_text(f"{USER}:{_PASSWORD_BCRYPT}\n")
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(self.folder / "data")}},
            "http": {"addr": self.host},
            "auth": {"htpasswd": {"realm": "test", "path": str(self.folder / "htpasswd")}},
        }
        self._flags = ["--plain-http"]
        verify = True
        if self._authority:
            pair = self._authority.issue()
            for name, text in (
                ("certificate", pair.certificate),
                ("key", pair.key),
                ("ca", self._authority.certificate),
            ):
                (self.folder / name).write_text(text)
            config["http"]["tls"] = {name: str(self.folder / name) for name in ("certificate", "key")}
            self._flags = [f"--ca-file={self.folder / 'ca'}", "--plain-http=false"]
            verify = self._authority.client_context()
        (self.folder / "config.yml").write_text(json.dumps(config | self._settings))
        command = [programs()["registry"], "serve", self.folder / "config.yml"]
        scheme = "https" if self._authority else "http"
        self._start(command, {"AWS_EC2_METADATA_DISABLED": "true"}, f"{scheme}://{self.host}/", verify)
        return self

    def oras(self, *args, cwd=None):
        """Runs an ORAS command as `USER`, and returns what it has printed."""
        command = [programs()["oras"], *args, f"--username={USER}", "--password-stdin", *self._flags]
        env = {"HOME": str(self.folder), "PATH": os.defpath}
        done = subprocess.run(command, input=PASSWORD, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def new_reference(self):
        return f"{self.host}/team/model-{secrets.token_hex(4)}:v1"

    def push(self, folder, *args, url=None):
        """Runs `oras push` in the folder, by default of all its files to a new repository. Returns the URL."""
        reference = url.removeprefix("oci://") if url else self.new_reference()
        files = sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())
        self.oras("push", reference, *(args or files), cwd=folder)
        return f"oci://{reference}"

    def blob_file(self, sha256):
        """Where the server keeps a blob."""
        return self.folder / f"data/docker/registry/v2/blobs/sha256/{sha256[:2]}/{sha256}/data"

"""A real S3 server on loopback: rclone's `serve s3`, from conda-forge. A test that uses it is marked `slow`."""

import asyncio
import re
import secrets
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import boto3
import rattler
from botocore.config import Config

from specfleet_cli.cluster.tools import CHANNEL, cached
from tests.support.waiting import eventually

_PACKAGES = ("rclone >=1.69,<2",)
_KEY_ID = "test-key"
_SECRET = "test-secret"


def rclone():
    return conda_programs("rclone", _PACKAGES) / "rclone"


def conda_programs(name, packages):
    """The folder with the programs of these packages. Needs the network only the first time."""

    async def install(prefix):
        downloads = prefix.parent / "conda"
        gateway = rattler.Gateway(cache_dir=downloads / "repodata")
        records = await rattler.solve([CHANNEL], packages, gateway, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)

    def fill(prefix):
        with ThreadPoolExecutor(1) as pool:  # the caller's thread may have an event loop
            pool.submit(asyncio.run, install(prefix)).result()

    return cached(name, packages, fill) / "bin"


def client_environment(endpoint):
    """The variables that point boto3 at `endpoint`, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": _KEY_ID,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "no_proxy": "127.0.0.1",
    }


class S3Server:
    """Listens once entered, and checks each request's signature. `environment` is what a client needs."""

    def __init__(self, folder):
        self._buckets = folder / "buckets"
        self._buckets.mkdir()
        self._log = folder / "rclone.log"

    def __enter__(self):
        command = [rclone(), "serve", "s3", self._buckets, "--addr=127.0.0.1:0", f"--auth-key={_KEY_ID},{_SECRET}"]
        command += ["--config=", f"--cache-dir={self._log.parent}"]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            self.endpoint = eventually(self._logged_endpoint)
        except BaseException:
            self.__exit__()
            raise
        self.environment = client_environment(self.endpoint)
        session = boto3.Session(_KEY_ID, _SECRET, region_name=self.environment["AWS_DEFAULT_REGION"])
        self._client = session.client("s3", endpoint_url=self.endpoint, config=Config(proxies={}))
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _logged_endpoint(self):
        assert self._process.poll() is None, self._log.read_text()
        match = re.search(r"(http://127\.0\.0\.1:\d+)/", self._log.read_text())
        return match and match[1]

    def new_bucket(self):
        """Returns the `s3://` URL of a new, empty bucket."""
        name = f"bucket-{secrets.token_hex(4)}"
        self._client.create_bucket(Bucket=name)
        return f"s3://{name}"

    def folder(self, url):
        """Where the server keeps the objects under an `s3://` URL, as plain files. It does not notice changes there."""
        return self._buckets / url.removeprefix("s3://")

    @contextmanager
    def frozen(self):
        """The server takes connections and answers nothing."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

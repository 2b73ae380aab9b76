"""A store in an S3 bucket. Credentials, region and endpoint come from the usual `AWS_*` variables."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import botocore.session
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from specfleet_store.entry import Entry
from specfleet_store.weights.errors import FetchError
from specfleet_store.weights.s3_client import make_client

_CONFIG = Config(connect_timeout=5, read_timeout=30, retries={"mode": "standard", "total_max_attempts": 3})


class S3Store:
    """Implements `Store`."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._bucket, _, self._prefix = f"{self._url}/".partition("://")[2].partition("/")
        with self._as_os_errors(""):
            self._client = make_client(self._bucket, botocore.session.get_session(), _CONFIG)

    def entries(self, folder: str = "") -> list[Entry]:
        prefix = self._prefix + (f"{folder}/" if folder else "")
        with self._as_os_errors(folder):
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            return sorted(
                Entry(item["Key"].removeprefix(self._prefix), item["Size"], item["LastModified"].timestamp())
                for page in pages
                for item in page.get("Contents", [])
                if not item["Key"].endswith("/")  # consoles and file gateways mark a folder so
            )

    def read(self, key: str) -> bytes:
        with self._as_os_errors(key):
            data: bytes = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)["Body"].read()
        return data

    def write(self, key: str, data: bytes) -> None:
        with self._as_os_errors(key):
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data)

    def download(self, key: str, path: Path) -> None:
        with self._as_os_errors(key):
            self._client.download_file(self._bucket, self._prefix + key, str(path))

    def upload(self, path: Path, key: str) -> None:
        with self._as_os_errors(key):
            self._client.upload_file(str(path), self._bucket, self._prefix + key)

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with self._as_os_errors(key):
                self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    @contextmanager
    def _as_os_errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            missing = error.response.get("Error", {}).get("Code") in ("NoSuchKey", "404")
            raise (FileNotFoundError if missing else OSError)(f"{self._url}/{key}: {error}") from error
        except (BotoCoreError, Boto3Error, FetchError, ValueError) as error:
            raise OSError(f"{self._url}/{key}: {error}") from error

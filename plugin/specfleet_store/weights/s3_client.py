"""S3 through boto3, with all its ways to find credentials but the machine's own identity, unless that is asked for."""

import os
import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import boto3
import botocore.loaders
import botocore.parsers
import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from specfleet_store.weights.errors import FetchError
from specfleet_store.weights.http import (
    CONNECT_TIMEOUT_S,
    READ_TIMEOUT_S,
    ca_bundle,
    check_range,
    host_of,
    network_errors,
    range_header,
)
from specfleet_store.weights.source import PIECE_BYTES, THREADS
from specfleet_store.weights.variables import UNSIGNED_ENV

_CONFIG = Config(
    connect_timeout=CONNECT_TIMEOUT_S,
    read_timeout=READ_TIMEOUT_S,
    retries={"total_max_attempts": 1},  # The download tries again, from the byte that it has reached.
    max_pool_connections=2 * THREADS,
    response_checksum_validation="when_required",  # It cannot check a range.
)
_LOADER = botocore.loaders.create_loader()
"""It keeps the description of the API, which takes most of a new client's time to read."""
_NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
_NO_CREDENTIALS = (
    "there are no S3 credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, in a pod through a storageSecret"
    f" that exists. A public bucket needs {UNSIGNED_ENV}=true"
)


class S3Object(NamedTuple):
    key: str
    etag: str
    size_bytes: int


class Refusal(Exception):
    """The server has answered with an error."""

    def __init__(self, status: int, code: str) -> None:
        self.status = status
        self.code = code


class S3Client:
    """The client of one bucket. Each method raises `Refusal` or `FetchError`."""

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        try:
            self._client = _reading_client(bucket)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise FetchError(f"the AWS settings are wrong: {error}") from None
        self.endpoint: str = self._client.meta.endpoint_url

    def list_objects(self, prefix: str) -> tuple[list[S3Object], list[str]]:
        """Returns the objects whose key has no slash after the prefix, and the further prefixes up to such a slash."""
        paginator = self._client.get_paginator("list_objects_v2")
        with self._errors():
            pages = list(paginator.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"))
        items = [item for page in pages for item in page.get("Contents", [])]
        prefixes = [each["Prefix"] for page in pages for each in page.get("CommonPrefixes", [])]
        return [S3Object(item["Key"], item.get("ETag", ""), item["Size"]) for item in items], prefixes

    def head(self, item: S3Object, part: int | None = None) -> Mapping[str, str]:
        """Returns the headers of an object, with its checksums, or of one part of it. Their names are in lower case."""
        options = {"PartNumber": part} if part else {"ChecksumMode": "ENABLED"}
        with self._errors():
            return dict(self._client.head_object(**self._naming(item), **options)["ResponseMetadata"]["HTTPHeaders"])

    def get(self, item: S3Object, start: int, end: int) -> Generator[bytes, None, None]:
        """Yields a range of the object, if it still has this ETag."""
        with self._errors():
            reply = self._client.get_object(**self._naming(item), Range=range_header(start, end))
            with closing(reply["Body"]) as body:
                check_range(reply["ResponseMetadata"]["HTTPStatusCode"], start, end, item.size_bytes)
                yield from body.iter_chunks(PIECE_BYTES)

    def _naming(self, item: S3Object) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": item.key} | ({"IfMatch": item.etag} if item.etag else {})

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with network_errors(host_of(self.endpoint), *_NETWORK_ERRORS):
                yield
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise Refusal(status, error.response.get("Error", {}).get("Code", "")) from None
        except exceptions.NoCredentialsError:
            raise FetchError(_NO_CREDENTIALS) from None
        except exceptions.BotoCoreError as error:
            raise FetchError(" ".join(str(error).split())) from None
        except botocore.parsers.ResponseParserError:
            raise FetchError(f"{host_of(self.endpoint)} is no S3 server; check AWS_ENDPOINT_URL") from None


def make_client(bucket: str, session: botocore.session.Session, config: Config) -> Any:
    """Returns boto3's client for a bucket, with the keys, the server and the authorities that the variables name."""
    key_id = _setting("AWS_ACCESS_KEY_ID")
    secret = _setting("AWS_SECRET_ACCESS_KEY")
    if bool(key_id) != bool(secret):
        raise FetchError("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY go together, and one of them is missing")
    if key_id:
        session.set_credentials(key_id, secret, _setting("AWS_SESSION_TOKEN") or None)
    endpoint = _setting("AWS_ENDPOINT_URL_S3") or _setting("AWS_ENDPOINT_URL")
    if endpoint and not endpoint.startswith(("https://", "http://")):
        raise FetchError("AWS_ENDPOINT_URL must begin with https:// or http://")
    region = _setting("AWS_DEFAULT_REGION") or _setting("AWS_REGION")
    bundle = ca_bundle()
    client = boto3.Session(botocore_session=session, region_name=region or None).client(
        "s3", endpoint_url=endpoint.rstrip("/") or None, verify=None if bundle is True else bundle, config=config
    )
    _check_bucket(bucket, client.meta.endpoint_url)
    return client


def _reading_client(bucket: str) -> Any:
    session = botocore.session.get_session()
    session.register_component("data_loader", _LOADER)
    # In a pod, the metadata service would lend the node's identity to whoever names a model.
    if _setting("AWS_EC2_METADATA_DISABLED").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    is_unsigned = _setting(UNSIGNED_ENV).lower() in ("true", "yes", "1")
    return make_client(bucket, session, _CONFIG.merge(Config(signature_version=UNSIGNED)) if is_unsigned else _CONFIG)


def _check_bucket(bucket: str, endpoint: str) -> None:
    """Refuses a name such as NAME--x-s3 outside AWS. boto3 would send its signed requests to another host."""
    host = host_of(endpoint)
    if re.search(r"--\w+-s3$", bucket) and not host.endswith((".amazonaws.com", ".amazonaws.com.cn")):
        raise FetchError(f"the bucket's name ends like one of AWS's special buckets, which {host} has not; use another")


def _setting(name: str) -> str:
    """A variable's value. A Secret that was made from a file keeps the file's BOM and last newline."""
    return os.environ.get(name, "").removeprefix("\ufeff").strip()

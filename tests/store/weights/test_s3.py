"""Buckets, against MinIO."""

import hashlib
import json
import random
import socket
import sys
from functools import partial

import pytest

from specfleet_store.store import open_store
from specfleet_store.weights.s3_checksums import find_checksums
from specfleet_store.weights.variables import UNSIGNED_ENV
from tests.store.weights.failures import lasting
from tests.support.faulty_proxy import FaultyProxy
from tests.support.hub import read_files
from tests.support.model_stores import KMS_KEY

pytestmark = pytest.mark.slow
MIB = 2**20
KMS = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": KMS_KEY}


def test_a_missing_boto3_is_named(fetch, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)  # as if it were not installed
    assert "a bucket needs boto3" in lasting(fetch, "s3://bucket/model")


def test_only_the_models_own_files_are_fetched(s3, model, fetch):
    wanted = read_files(model)
    (model / "checkpoint-500").mkdir()
    others = ["pytorch_model.bin", "modeling.py", "._config.json", "model.gguf", "checkpoint-500/model.safetensors"]
    for name in others:
        (model / name).write_text("no")
    url = s3.upload(model)
    s3.upload(model / "checkpoint-500", f"{url}-v2")
    assert read_files(fetch(f"{url}/")) == wanted
    assert read_files(fetch(f"{url}/model.gguf")) == {"model.gguf": b"no"}


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "wrong-secret", "refuses the credentials (403 SignatureDoesNotMatch); check AWS_SEC"),
        ("AWS_ACCESS_KEY_ID", "nobody", "refuses the credentials (403 InvalidAccessKeyId); check AWS_ACCESS_KEY_ID"),
        ("AWS_SECRET_ACCESS_KEY", "", "one of them is missing"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:1", "must begin with https:// or http://"),
        (UNSIGNED_ENV, "true", "denies access to the list of objects (403 AccessDenied)"),
    ],
)
def test_a_wrong_setting_is_named(s3, fetch, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    message = lasting(fetch, f"s3://{s3.new_bucket()}/model")
    assert cause in message and "wrong-secret" not in message


@pytest.mark.parametrize("suffix", ["--x-s3", "--xa-s3", "--op-s3"])
def test_a_buckets_name_cannot_lead_away_from_the_endpoint(fetch, monkeypatch, suffix):
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_: pytest.fail(f"it would connect to {host}"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    url = f"s3://models--use1-az4{suffix}/chat"
    assert "special buckets" in lasting(fetch, url)
    with pytest.raises(OSError, match="special buckets"):
        open_store(url)


def test_what_is_missing_is_named(s3, model, fetch):
    (model / "model-00002-of-00002.safetensors").unlink()
    url = s3.upload(model)
    assert "has no bucket no-such-bucket" in lasting(fetch, "s3://no-such-bucket/model")
    assert "has no object there" in lasting(fetch, f"{url}-typo")
    assert "holds only folders, such as 'chat'" in lasting(fetch, url.removesuffix("/chat"))
    assert "has no config.json" in lasting(fetch, f"{url}/additional_chat_templates")
    assert "has no model-00002-of-00002.safetensors, which" in lasting(fetch, url)
    for path in model.glob("model*"):
        path.rename(path.with_suffix(".bin"))
    assert "can run code and are never fetched" in lasting(fetch, s3.upload(model))


def test_keys_from_files_with_a_last_newline_work(s3, model, fetch, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"):
        monkeypatch.setenv(name, f"\ufeff{s3.environment[name]}\r\n")
    assert read_files(fetch(s3.upload(model))) == read_files(model)


def test_without_keys_no_metadata_service_is_asked_and_only_a_public_bucket_is_read(s3, model, fetch, monkeypatch):
    url = s3.upload(model)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    with socket.create_server(("127.0.0.1", 0)) as stand_in:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{stand_in.getsockname()[1]}")
        assert "there are no S3 credentials" in lasting(fetch, url)
        stand_in.setblocking(False)
        with pytest.raises(BlockingIOError):
            stand_in.accept()
        bucket = url.split("/")[2]
        grant = {"Effect": "Allow", "Principal": "*", "Action": ["s3:ListBucket", "s3:GetObject"]}
        grant["Resource"] = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
        s3.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [grant]}))
        monkeypatch.setenv(UNSIGNED_ENV, "true")
        assert read_files(fetch(url)) == read_files(model)


def upload_weights(s3, bucket, part_sizes, **options):
    """Uploads in parts of these sizes, or in one request if there is one."""
    parts = [random.Random(size).randbytes(size) for size in part_sizes]
    s3.client.put_object(Bucket=bucket, Key="config.json", Body=b"{}")
    where = {"Bucket": bucket, "Key": "model.safetensors"}
    if len(parts) == 1:
        s3.client.put_object(**where, Body=parts[0], **options)
        return parts[0]
    where["UploadId"] = s3.client.create_multipart_upload(**where, **options)["UploadId"]
    algorithm = {name: value for name, value in options.items() if name == "ChecksumAlgorithm"}
    receipts = []
    for number, part in enumerate(parts, 1):
        reply = s3.client.upload_part(**where, PartNumber=number, Body=part, **algorithm)
        receipts.append(
            {"PartNumber": number} | {key: reply[key] for key in reply if key.startswith(("ETag", "Check"))}
        )
    s3.client.complete_multipart_upload(**where, MultipartUpload={"Parts": receipts})
    return b"".join(parts)


@pytest.mark.full
@pytest.mark.parametrize(
    ("part_sizes", "options", "checked_by"),
    [
        ([MIB], {"ChecksumAlgorithm": "SHA256"}, "SHA256 checksum"),
        ([MIB], {"ChecksumAlgorithm": "SHA1"}, "SHA1 checksum"),
        ([5 * MIB, 5 * MIB, 7], {}, "ETag"),
        ([5 * MIB, 6 * MIB, 7], {}, "ETag"),
        ([5 * MIB, MIB], {"ChecksumAlgorithm": "CRC32"}, "CRC32 checksum"),
        ([5 * MIB, MIB], {"ChecksumAlgorithm": "SHA256"} | KMS, "SHA256 checksum"),
        ([MIB], {"ChecksumAlgorithm": "CRC32"} | KMS, "CRC32 checksum"),
        ([MIB], KMS, None),
        ([5 * MIB, MIB], {"ServerSideEncryption": "AES256"}, None),
    ],
)
def test_each_kind_of_upload_is_checked_as_far_as_it_can_be(
    s3, fetch, monkeypatch, caplog, part_sizes, options, checked_by
):
    fetch = partial(fetch, range_bytes=4 * MIB)
    bucket = s3.new_bucket()
    weights = upload_weights(s3, bucket, part_sizes, **options)
    assert (fetch(f"s3://{bucket}") / "model.safetensors").read_bytes() == weights
    assert ("Only the size of model.safetensors is checked" in caplog.text) == (checked_by is None)
    if checked_by:
        with FaultyProxy(s3.host) as proxy:
            proxy.damages = 10_000
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.host}")
            assert f"model.safetensors does not match its {checked_by}" in lasting(fetch, f"s3://{bucket}")


@pytest.mark.parametrize(
    ("headers", "labels"),
    [
        ({"x-amz-server-side-encryption": "AES256"}, ["ETag"]),
        ({"x-amz-server-side-encryption": "AES256", "x-amz-checksum-crc64nvme": "AAAAAAAAAAA="}, ["ETag"]),
        ({"x-amz-server-side-encryption": "aws:kms:dsse"}, []),
        ({"x-amz-server-side-encryption": "AES256", "x-amz-storage-class": "EXPRESS_ONEZONE"}, []),
    ],
)
def test_on_aws_the_etag_counts_only_where_it_is_an_md5(headers, labels):
    usual = {"server": "AmazonS3", "etag": f'"{hashlib.md5().hexdigest()}"'}
    assert [checksum.label for checksum in find_checksums(usual | headers)] == labels


@pytest.mark.full
def test_a_server_without_checksums_works(s3_url, model, fetch):
    store = open_store(s3_url)
    for name, data in read_files(model).items():
        store.write(name, data)
    assert read_files(fetch(s3_url)) == read_files(model)

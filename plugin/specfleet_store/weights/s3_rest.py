"""S3 without boto3, which vLLM's CPU image lacks. It takes its settings from the environment alone."""

import hashlib
import hmac
import re
import time
from collections.abc import Generator, Mapping
from http import HTTPStatus
from urllib.parse import quote, urlencode, urlsplit
from xml.etree import ElementTree

import requests

from specfleet_store.weights import s3_api
from specfleet_store.weights.errors import FetchError
from specfleet_store.weights.http import Http, check_range, host_of, pieces, range_header, small_body
from specfleet_store.weights.s3_api import NO_CREDENTIALS, Keys, Refusal, S3Object

_ALGORITHM = "AWS4-HMAC-SHA256"
_EMPTY_BODY = hashlib.sha256().hexdigest()


class RestApi:
    """Implements `S3Api`."""

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        self._keys = s3_api.keys_in_environment()
        self._region = s3_api.region_in_environment() or "us-east-1"
        self._given_endpoint = s3_api.endpoint_in_environment()
        self._http = Http()

    @property
    def endpoint(self) -> str:
        return self._given_endpoint or f"https://s3.{self._region}.amazonaws.com"

    def list_objects(self, prefix: str) -> tuple[list[S3Object], list[str]]:
        query = {"list-type": "2", "prefix": prefix, "delimiter": "/"}
        objects: list[S3Object] = []
        prefixes: list[str] = []
        while True:
            body = small_body(self._send("GET", "", query, {}))
            try:
                page = ElementTree.fromstring(body)
                objects += map(_read_object, page.findall("{*}Contents"))
            except (ElementTree.ParseError, ValueError):
                raise FetchError(f"{host_of(self.endpoint)} is no S3 server; check AWS_ENDPOINT_URL") from None
            prefixes += (each.text or "" for each in page.findall("{*}CommonPrefixes/{*}Prefix"))
            query["continuation-token"] = page.findtext("{*}NextContinuationToken", "")
            if not query["continuation-token"]:
                return objects, prefixes

    def head(self, item: S3Object, part: int | None = None) -> Mapping[str, str]:
        query = {"partNumber": str(part)} if part else {}
        headers = {} if part else {"x-amz-checksum-mode": "ENABLED"}
        response = self._send("HEAD", item.key, query, headers | _if_match(item))
        small_body(response)
        return dict(response.headers.lower_items())

    def get(self, item: S3Object, start: int, end: int) -> Generator[bytes, None, None]:
        with self._send("GET", item.key, {}, {"range": range_header(start, end)} | _if_match(item)) as response:
            check_range(response.status_code, start, end, item.size_bytes)
            yield from pieces(response)

    def _send(self, method: str, key: str, query: dict[str, str], headers: dict[str, str]) -> requests.Response:
        response = self._send_once(method, key, query, headers)
        region = response.headers.get("x-amz-bucket-region", self._region)
        if response.status_code >= 300 and region != self._region and re.fullmatch(r"[-a-z0-9]+", region):
            response.close()
            self._region = region
            response = self._send_once(method, key, query, headers)
        if response.status_code not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            code = re.search(rb"<Code>(\w+)</Code>", small_body(response))
            raise Refusal(response.status_code, code[1].decode() if code else "")
        return response

    def _send_once(self, method: str, key: str, query: dict[str, str], headers: dict[str, str]) -> requests.Response:
        path = quote(f"/{self._bucket}/{key}" if key else f"/{self._bucket}")
        url = f"{self.endpoint}{path}?{urlencode(sorted(query.items()), quote_via=quote)}".removesuffix("?")
        if not s3_api.is_unsigned():
            if self._keys is None:
                raise FetchError(NO_CREDENTIALS)
            headers = _signed(method, url, headers, self._keys, self._region)
        return self._http.send(method, url, headers)


def _signed(method: str, url: str, headers: dict[str, str], keys: Keys, region: str) -> dict[str, str]:
    """Adds AWS's Signature Version 4 to a request that has no body, a sorted query and lower-case headers."""
    parts = urlsplit(url)
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = headers | {"host": parts.netloc, "x-amz-date": now, "x-amz-content-sha256": _EMPTY_BODY}
    if keys.session_token:
        headers["x-amz-security-token"] = keys.session_token
    names = ";".join(sorted(headers))
    lines = "".join(f"{name}:{value}\n" for name, value in sorted(headers.items()))
    request = "\n".join([method, parts.path, parts.query, lines, names, _EMPTY_BODY])
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    to_sign = "\n".join([_ALGORITHM, now, scope, hashlib.sha256(request.encode()).hexdigest()])
    signature = f"AWS4{keys.secret}".encode()
    for text in (*scope.split("/"), to_sign):
        signature = hmac.digest(signature, text.encode(), "sha256")
    fields = f"Credential={keys.key_id}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
    return headers | {"authorization": f"{_ALGORITHM} {fields}"}


def _read_object(entry: ElementTree.Element) -> S3Object:
    return S3Object(entry.findtext("{*}Key", ""), entry.findtext("{*}ETag", ""), int(entry.findtext("{*}Size", "")))


def _if_match(item: S3Object) -> dict[str, str]:
    return {"if-match": item.etag} if item.etag else {}

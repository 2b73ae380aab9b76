"""Reads from a registry by the OCI distribution API. vLLM's image has no client for it.

Whoever names a model chooses the registry, and that chooses where redirects and token requests go. So all of those
need TLS, which no metadata service has, unless the registry itself may do without.
"""

import json
import os
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests

from specfleet_store.outages import is_outage
from specfleet_store.weights.docker_config import DOCKER_HUB, find_login, registry_host
from specfleet_store.weights.errors import FetchError, Outage
from specfleet_store.weights.http import Http, NoTls, host_of, is_loopback, small_body
from specfleet_store.weights.url import OciUrl
from specfleet_store.weights.variables import PLAIN_HTTP_ENV, REGISTRY_AUTH_ENV

_MOST_REDIRECTS = 5
_TOKEN_SERVICE = "token service"
_REFUSED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_CHALLENGE_PARAMETER = re.compile(r'(\w+)=(?:"([^"]*)"|([^\s,]*))')


class OciClient:
    """The client of one repository. Any thread may call it."""

    def __init__(self, url: OciUrl) -> None:
        self.host = registry_host(url.registry)
        is_official_image = self.host == DOCKER_HUB and "/" not in url.repository
        self.repository = f"library/{url.repository}" if is_official_image else url.repository
        self._login = find_login(url)
        self._http = Http()
        self._origin = f"https://{self.host}"
        self._authorization: dict[str, str] = {}

    def get(self, path: str, headers: Mapping[str, str], what: str) -> requests.Response:
        """Returns a successful response with its body unread. `path` lies under the repository, and names `what`."""
        response = self._ask_registry(path, headers)
        if response.status_code == HTTPStatus.UNAUTHORIZED:  # It is the first request, or the token has expired.
            small_body(response)
            self._authorization = self._answer(response.headers.get("WWW-Authenticate", ""))
            response = self._ask_registry(path, headers)
        for _ in range(_MOST_REDIRECTS):
            if not response.is_redirect:
                break
            response.close()
            url = self._checked(response.url, response.headers["Location"])
            authorization = self._authorization if url.startswith(f"{self._origin}/") else {}
            response = self._http.send("GET", url, {**headers, **authorization})
        if response.status_code not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            raise self._error(response, what)
        return response

    def _ask_registry(self, path: str, headers: Mapping[str, str]) -> requests.Response:
        path = f"/v2/{self.repository}/{path}"
        try:
            return self._http.send("GET", self._origin + path, {**headers, **self._authorization})
        except NoTls as error:
            if not _may_be_plain(self._origin):
                raise FetchError(f"{error}; give it a certificate, or list it in {PLAIN_HTTP_ENV}") from None
        self._origin = f"http://{self.host}"
        return self._http.send("GET", self._origin + path, {**headers, **self._authorization})

    def _checked(self, base: str, link: str) -> str:
        """Returns the URL that the registry has pointed to, if it may be followed."""
        try:
            url = urljoin(base, link)
            scheme = urlsplit(url).scheme
            allowed = scheme == "https" or (scheme == "http" and _may_be_plain(self._origin) and _may_be_plain(url))
        except ValueError:
            raise FetchError(f"{self.host} points to a malformed address") from None
        if not allowed:
            raise FetchError(f"{self.host} points to {host_of(url):.100} without TLS; see {PLAIN_HTTP_ENV}")
        return url

    def _answer(self, challenge: str) -> dict[str, str]:
        """Returns the header that answers a WWW-Authenticate header."""
        basic = {"Authorization": f"Basic {self._login.basic}"} if self._login else {}
        if not challenge.lower().startswith("bearer "):
            return basic
        given = {name.lower(): quoted or bare for name, quoted, bare in _CHALLENGE_PARAMETER.findall(challenge)}
        realm = self._checked(self._origin, given.get("realm", ""))
        query = {"service": given.get("service", self.host), "scope": f"repository:{self.repository}:pull"}
        if self._login and self._login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": self._login.identity_token}
            response = self._http.send("POST", realm, {}, data=query | grant | {"client_id": "specfleet"})
        else:
            response = self._http.send("GET", realm, basic, params=query)
        if response.status_code != HTTPStatus.OK:
            raise self._error(response, _TOKEN_SERVICE)
        reply = _json_object(response)
        token = reply.get("token") or reply.get("access_token")
        if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
            raise FetchError(f"the token service of {self.host} has sent no token")
        return {"Authorization": f"Bearer {token}"}

    def _error(self, response: requests.Response, what: str) -> FetchError:
        status = response.status_code
        codes = re.findall(rb'"code"\s*:\s*"([A-Z_]{1,40})"', small_body(response))
        answer = " ".join([str(status), *(code.decode() for code in codes[:1])])
        if is_outage(status):
            return Outage(f"{host_of(response.url)} answers {answer}")
        is_login = status in _REFUSED and (what == _TOKEN_SERVICE or response.url.startswith(f"{self._origin}/"))
        if is_login and self._login:
            return FetchError(
                f"{self.host} refuses the credentials ({answer}); check the password, and that the repository"
                f" {self.repository} exists and this user may pull from it"
            )
        if is_login:
            return FetchError(
                f"{self.host} needs credentials ({answer}), or has no repository {self.repository}; add an entry for"
                f" that host to storageSecret's key {REGISTRY_AUTH_ENV}, or to ~/.docker/config.json"
            )
        if status == HTTPStatus.NOT_FOUND:
            return FetchError(f"{self.host} has no {what} for the repository {self.repository} ({answer})")
        return FetchError(f"{host_of(response.url)} answers {answer} for the {what}")


def _may_be_plain(url: str) -> bool:
    listed = os.environ.get(PLAIN_HTTP_ENV, "").lower().replace(",", " ").split()
    parts = urlsplit(url)
    # Parsers disagree on which host a URL with a user's name has.
    return "@" not in parts.netloc and (parts.netloc.lower() in listed or is_loopback(parts.hostname or ""))


def _json_object(response: requests.Response) -> dict[str, Any]:
    try:
        return dict(json.loads(small_body(response)))
    except (ValueError, TypeError, RecursionError):
        return {}

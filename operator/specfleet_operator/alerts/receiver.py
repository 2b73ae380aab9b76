"""`/alerts`: Alertmanager's webhook. It retries a 5xx and no 4xx, so only a passing fault is a 5xx."""

import asyncio
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import Annotated, Literal
from weakref import WeakValueDictionary

from aiohttp import web
from pydantic import AwareDatetime, Field, ValidationError

from specfleet_api.kube.credentials import CredentialsError
from specfleet_api.resource import AlertAction, Model
from specfleet_operator import metrics
from specfleet_operator.alerts import store
from specfleet_operator.alerts.store import Notice
from specfleet_operator.alerts.tokens import EVERYWHERE, Tokens
from specfleet_operator.controller.work_queue import Loop
from specfleet_operator.kube.client import ApiError, Kube
from specfleet_operator.observe.snapshot import digest

log = logging.getLogger(__name__)

BODY_LIMIT_BYTES = 1 << 20
OPEN_LIMIT_BYTES = 4 << 20
"""For each token, so that one sender can neither fill the memory nor shut out the others."""
_READ_TIMEOUT_S = 10
_TEXT_LIMIT = 128
_ACTION = "specfleet_action"
_SUBJECT = ("namespace", "speculativedeployment")
_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


class _Sent(Model):
    status: Literal["firing", "resolved"]
    labels: dict[str, str] = Field(fail_fast=True)
    starts_at: Annotated[AwareDatetime, Field(ge=_EARLIEST, le=_LATEST)]
    ends_at: AwareDatetime | None = None
    fingerprint: Annotated[str, Field(max_length=_TEXT_LIMIT)] = ""


class _Body(Model):
    alerts: list[_Sent] = Field(fail_fast=True)  # a million errors take more memory than the pod has


class _Refused(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class AlertReceiver:
    def __init__(self, kube: Kube, loop: Loop, tokens: Tokens, expiry_s: float, namespace: str | None) -> None:
        self._kube = kube
        self._loop = loop
        self._tokens = tokens
        self._expiry = timedelta(seconds=expiry_s)
        self._namespace = namespace
        self._turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._open_bytes: Counter[frozenset[str]] = Counter()

    async def handle(self, request: web.Request) -> web.Response:
        try:
            response = web.json_response(await self._take(request))
        except _Refused as refusal:
            response = _refusal(refusal.status, str(refusal))
        except (ApiError, CredentialsError) as error:
            log.warning("/alerts: %s", error)  # the sender may have no token, so the detail is for the log
            response = _refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the operator cannot use the API server; see its log")
        metrics.ALERT_REQUESTS.labels(response.status).inc()
        return response

    async def _take(self, request: web.Request) -> dict[str, int]:
        if not self._loop.leading:
            raise _Refused(HTTPStatus.SERVICE_UNAVAILABLE, "this operator is not ready, or is not the leader")
        scopes = await self._tokens.scopes(request.headers.get("Authorization", ""))
        if not scopes:
            raise _Refused(HTTPStatus.UNAUTHORIZED, "the bearer token is missing or wrong")
        with self._room(request, frozenset(scopes)):
            return await self._accept(await _read(request), scopes)

    @contextmanager
    def _room(self, request: web.Request, sender: frozenset[str]) -> Iterator[None]:
        declared = None if "Content-Encoding" in request.headers else request.content_length
        size = BODY_LIMIT_BYTES if declared is None else min(declared, BODY_LIMIT_BYTES)
        if self._open_bytes[sender] + size > OPEN_LIMIT_BYTES:
            message = f"this token's open requests would hold over {OPEN_LIMIT_BYTES >> 20} MiB; try again shortly"
            raise _Refused(HTTPStatus.SERVICE_UNAVAILABLE, message)
        self._open_bytes[sender] += size
        try:
            yield
        finally:
            self._open_bytes[sender] -= size

    async def _accept(self, body: _Body, scopes: set[str]) -> dict[str, int]:
        notices: defaultdict[tuple[str, str], list[Notice]] = defaultdict(list)
        refusals = []
        for sent in body.alerts:
            if sent.labels.get(_ACTION):
                try:
                    subject, notice = self._subject(sent, scopes), self._notice(sent)
                    notices[subject].append(notice)
                except _Refused as refusal:
                    refusals.append(refusal)
        # A body is never sent again after a 4xx, so its good alerts are stored whatever the others are.
        taken = sum([await self._store(*subject, group) for subject, group in notices.items()])
        if refusals:
            message = f"{refusals[0]} ({len(refusals)} refused, {taken} accepted)"
            log.warning("/alerts: %s", message)
            raise _Refused(refusals[0].status, message)
        return {"accepted": taken, "ignored": len(body.alerts) - taken}

    def _subject(self, sent: _Sent, scopes: set[str]) -> tuple[str, str]:
        namespace, name = values = [sent.labels.get(label, "") for label in _SUBJECT]
        for label, value in zip(_SUBJECT, values, strict=True):
            if not _DNS_LABEL.fullmatch(value):
                raise _unusable(sent, f"its label {label} is {value[:_TEXT_LIMIT]!r}, which is not a name")
        if not scopes & {EVERYWHERE, namespace}:
            raise _Refused(HTTPStatus.FORBIDDEN, f"this token may not send alerts for the namespace {namespace}")
        if self._namespace not in (None, namespace):
            raise _unusable(sent, f"it is for the namespace {namespace}, which this operator does not watch")
        return namespace, name

    def _notice(self, sent: _Sent) -> Notice:
        action = sent.labels[_ACTION]
        if action not in list(AlertAction):
            raise _unusable(sent, f"its label {_ACTION} is {action[:_TEXT_LIMIT]!r}; use {', '.join(AlertAction)}")
        return Notice(
            fingerprint=sent.fingerprint or digest(sent.labels),
            name=_name(sent),
            action=AlertAction(action),
            starts_at=sent.starts_at.astimezone(UTC),
            ended_at=(sent.ends_at or sent.starts_at) if sent.status == "resolved" else None,
            lasts=self._expiry,
        )

    async def _store(self, namespace: str, name: str, notices: list[Notice]) -> int:
        # Requests for one resource take turns, or they would spend their attempts on conflicts with each other.
        turn = self._turns.setdefault((namespace, name), asyncio.Lock())
        async with turn:
            exists = await store.store(self._kube, namespace, name, notices)
        self._loop.wake(namespace, name)
        return len(notices) if exists else 0


async def _read(request: web.Request) -> _Body:
    try:
        async with asyncio.timeout(_READ_TIMEOUT_S):
            return _Body.model_validate_json((await request.read()).removeprefix(b"\xef\xbb\xbf"))
    except web.HTTPRequestEntityTooLarge:
        advice = "group alerts by resource, or set the receiver's max_alerts"
        raise _Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is over 1 MiB; {advice}") from None
    except (TimeoutError, ConnectionError):
        raise _Refused(HTTPStatus.SERVICE_UNAVAILABLE, f"the body did not arrive in {_READ_TIMEOUT_S} s") from None
    except web.RequestPayloadError:
        raise _Refused(HTTPStatus.BAD_REQUEST, "the body does not match its Content-Encoding") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"]))[:_TEXT_LIMIT] or "the body"
        raise _Refused(HTTPStatus.BAD_REQUEST, f"not Alertmanager's webhook format: {where}: {first['msg']}") from None


def _name(sent: _Sent) -> str:
    """It reaches the log, where a line break would start a line of the sender's own."""
    name = sent.labels.get("alertname", "unnamed")[:_TEXT_LIMIT]
    return "".join(character if character.isprintable() else " " for character in name)


def _unusable(sent: _Sent, why: str) -> _Refused:
    return _Refused(HTTPStatus.UNPROCESSABLE_ENTITY, f"the alert {_name(sent)!r} cannot act: {why}")


def _refusal(status: HTTPStatus, message: str) -> web.Response:
    response = web.json_response({"error": message}, status=status)
    if status is HTTPStatus.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    if status is HTTPStatus.SERVICE_UNAVAILABLE:
        response.force_close()  # a retry on this connection would come back here, and not reach the leader
    return response

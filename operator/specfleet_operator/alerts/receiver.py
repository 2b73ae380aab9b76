"""`/alerts`: the receiver of Alertmanager's notifications.

Alertmanager retries a 5xx and no 4xx, so only a passing fault is a 5xx.
"""

import asyncio
import codecs
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import Annotated, Literal, Protocol
from weakref import WeakValueDictionary

from aiohttp import web
from pydantic import AwareDatetime, Field, ValidationError

from specfleet_api.fields import Model
from specfleet_api.kube.credentials import CredentialsError
from specfleet_api.status import AlertAction
from specfleet_operator import metrics
from specfleet_operator.alerts.store import Notification, store_alerts
from specfleet_operator.alerts.tokens import EVERYWHERE, AlertTokens
from specfleet_operator.kube.client import ApiError, KubeClient
from specfleet_operator.kube.manifests import digest

log = logging.getLogger(__name__)

BODY_LIMIT_BYTES = 1 << 20
OPEN_LIMIT_BYTES = 4 << 20
"""The bodies that one token may have open, so that a sender can neither fill the memory nor shut out the others."""
_TEXT_LIMIT = 128
"""The most characters of a sender's text that are stored or quoted."""
_ACTION = "specfleet_action"
"""The label that says what an alert asks for. An alert without it is ignored."""
_SUBJECT = ("namespace", "speculativedeployment")
"""The labels that name an alert's resource."""
_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
# Times outside this range could overflow when they are converted to UTC.
_EARLIEST = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST = datetime(9999, 1, 1, tzinfo=UTC)


class ResourceQueue(Protocol):
    """What the receiver needs of the controller's work queue."""

    leading: bool

    def wake(self, namespace: str, name: str) -> None: ...


class _SentAlert(Model):
    status: Literal["firing", "resolved"]
    labels: dict[str, str] = Field(fail_fast=True)
    starts_at: Annotated[AwareDatetime, Field(ge=_EARLIEST, le=_LATEST)]
    ends_at: AwareDatetime | None = None
    fingerprint: Annotated[str, Field(max_length=_TEXT_LIMIT)] = ""


class _Payload(Model):
    alerts: list[_SentAlert] = Field(fail_fast=True)  # a million errors take more memory than the pod has


class _Refused(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class AlertReceiver:
    """Checks each notification's token, stores its alerts in their resources' statuses, and wakes those resources."""

    def __init__(
        self,
        kube: KubeClient,
        queue: ResourceQueue,
        tokens: AlertTokens,
        *,
        expiry_s: float,
        namespace: str | None,
        read_timeout_s: float = 10,
    ) -> None:
        self._kube = kube
        self._queue = queue
        self._tokens = tokens
        self._expiry = timedelta(seconds=expiry_s)
        self._namespace = namespace
        self._read_timeout_s = read_timeout_s
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._open_bytes: Counter[frozenset[str]] = Counter()
        """By sender, who is known by the namespaces that its token is good for."""

    async def handle(self, request: web.Request) -> web.Response:
        try:
            response = web.json_response(await self._receive(request))
        except _Refused as refusal:
            response = _refusal(refusal.status, str(refusal))
        except (ApiError, CredentialsError) as error:
            log.warning("/alerts: %s", error)  # the sender may have no token, so the detail is for the log
            response = _refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the operator cannot use the API server; see its log")
        metrics.ALERT_REQUESTS.labels(response.status).inc()
        return response

    async def _receive(self, request: web.Request) -> dict[str, int]:
        if not self._queue.leading:
            raise _Refused(HTTPStatus.SERVICE_UNAVAILABLE, "this operator is not ready, or is not the leader")
        scopes = await self._tokens.scopes(request.headers.get("Authorization", ""))
        if not scopes:
            raise _Refused(HTTPStatus.UNAUTHORIZED, "the bearer token is missing or wrong")
        with self._reserve_bytes(request, frozenset(scopes)):
            return await self._accept(await _read(request, self._read_timeout_s), scopes)

    @contextmanager
    def _reserve_bytes(self, request: web.Request, sender: frozenset[str]) -> Iterator[None]:
        """Counts the body toward its sender's limit. One of unknown size counts as the largest allowed."""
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

    async def _accept(self, body: _Payload, scopes: set[str]) -> dict[str, int]:
        notifications: defaultdict[tuple[str, str], list[Notification]] = defaultdict(list)
        refusals = []
        for sent in body.alerts:
            if sent.labels.get(_ACTION):
                try:
                    subject = self._subject(sent, scopes)
                    notification = self._notification(sent)
                    notifications[subject].append(notification)
                except _Refused as refusal:
                    refusals.append(refusal)
        # A body is never sent again after a 4xx, so its good alerts are stored whatever the others are.
        taken = sum([await self._store(*subject, group) for subject, group in notifications.items()])
        if refusals:
            message = f"{refusals[0]} ({len(refusals)} refused, {taken} accepted)"
            log.warning("/alerts: %s", message)
            raise _Refused(refusals[0].status, message)
        return {"accepted": taken, "ignored": len(body.alerts) - taken}

    def _subject(self, sent: _SentAlert, scopes: set[str]) -> tuple[str, str]:
        """The namespace and name of the alert's resource, if this token and this operator may act on it."""
        values = [sent.labels.get(label, "") for label in _SUBJECT]
        namespace, name = values
        for label, value in zip(_SUBJECT, values, strict=True):
            if not _DNS_LABEL.fullmatch(value):
                raise _unusable(sent, f"its label {label} is {value[:_TEXT_LIMIT]!r}, which is not a name")
        if not scopes & {EVERYWHERE, namespace}:
            raise _Refused(HTTPStatus.FORBIDDEN, f"this token may not send alerts for the namespace {namespace}")
        if self._namespace not in (None, namespace):
            raise _unusable(sent, f"it is for the namespace {namespace}, which this operator does not watch")
        return namespace, name

    def _notification(self, sent: _SentAlert) -> Notification:
        action = sent.labels[_ACTION]
        if action not in list(AlertAction):
            raise _unusable(sent, f"its label {_ACTION} is {action[:_TEXT_LIMIT]!r}; use {', '.join(AlertAction)}")
        return Notification(
            fingerprint=sent.fingerprint or digest(sent.labels),
            name=_name(sent),
            action=AlertAction(action),
            starts_at=sent.starts_at.astimezone(UTC),
            ended_at=(sent.ends_at or sent.starts_at) if sent.status == "resolved" else None,
            expiry=self._expiry,
        )

    async def _store(self, namespace: str, name: str, notifications: list[Notification]) -> int:
        # Requests for one resource take turns, or they would spend their attempts on conflicts with each other.
        lock = self._locks.setdefault((namespace, name), asyncio.Lock())
        async with lock:
            exists = await store_alerts(self._kube, namespace, name, notifications)
        self._queue.wake(namespace, name)
        return len(notifications) if exists else 0


async def _read(request: web.Request, timeout_s: float) -> _Payload:
    try:
        async with asyncio.timeout(timeout_s):
            return _Payload.model_validate_json((await request.read()).removeprefix(codecs.BOM_UTF8))
    except web.HTTPRequestEntityTooLarge:
        advice = "group alerts by resource, or set the receiver's max_alerts"
        raise _Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is over 1 MiB; {advice}") from None
    except (TimeoutError, ConnectionError):
        raise _Refused(HTTPStatus.SERVICE_UNAVAILABLE, f"the body did not arrive in {timeout_s:g} s") from None
    except web.RequestPayloadError:
        raise _Refused(HTTPStatus.BAD_REQUEST, "the body does not match its Content-Encoding") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"]))[:_TEXT_LIMIT] or "the body"
        raise _Refused(HTTPStatus.BAD_REQUEST, f"not Alertmanager's webhook format: {where}: {first['msg']}") from None


def _name(sent: _SentAlert) -> str:
    """The alert's name, made printable. It reaches the log, where a line break would start a line of its own."""
    name = sent.labels.get("alertname", "unnamed")[:_TEXT_LIMIT]
    return "".join(character if character.isprintable() else " " for character in name)


def _unusable(sent: _SentAlert, why: str) -> _Refused:
    return _Refused(HTTPStatus.UNPROCESSABLE_ENTITY, f"the alert {_name(sent)!r} cannot act: {why}")


def _refusal(status: HTTPStatus, message: str) -> web.Response:
    response = web.json_response({"error": message}, status=status)
    if status is HTTPStatus.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    if status is HTTPStatus.SERVICE_UNAVAILABLE:
        response.force_close()  # a retry on this connection would come back here, and not reach the leader
    return response

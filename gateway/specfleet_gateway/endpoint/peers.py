"""Lets an endpoint's pods tell each other what their tenants have used."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ConfigDict, ValidationError

from specfleet_gateway.endpoint.quota import Account, Quotas
from specfleet_gateway.util.auth import ApiKey

log = logging.getLogger(__name__)

ACCOUNTS_PATH = "/specfleet/accounts"
POLL_S = 0.25
SILENCE_S = 3
"""A pod that has not answered for this long is assumed to use an even share of every rate."""
_TIMEOUT_S = 1


class _Report(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    process: str
    """Random, so that a restart shows, and a pod knows its own address among the others."""
    accounts: dict[str, Account]


@dataclass
class _Peer:
    heard_at: float
    process: str = ""
    accounts: dict[str, Account] = field(default_factory=dict)
    silent: bool = False


class PeerExchange:
    """Serves this pod's accounts, and keeps reading those of the other pods."""

    def __init__(self, quotas: Quotas, token: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.token = token
        """What all the pods share. It may be replaced at any time. Without one, the route is closed."""
        self._quotas = quotas
        self._clock = clock
        self._process = secrets.token_hex(8)
        self._peers: dict[str, _Peer] = {}

    def add_route(self, app: FastAPI) -> None:
        app.add_api_route(ACCOUNTS_PATH, self._report)

    def update(self, addresses: Iterable[str]) -> None:
        """Names each pod that may serve, as HOST:PORT. This one may be among them."""
        self._peers = {address: self._peers.get(address) or _Peer(self._clock()) for address in addresses}

    async def run(self) -> None:
        """Runs until it is cancelled."""
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S)) as session:
            while True:
                await self.poll(session)
                await asyncio.sleep(POLL_S)

    async def poll(self, session: aiohttp.ClientSession) -> None:
        """Reads every other pod once, unless no tenant has a rate."""
        if not self._quotas.limits_anyone:
            self._peers = {address: _Peer(self._clock()) for address in self._peers}
            return
        others = {address: peer for address, peer in self._peers.items() if peer.process != self._process}
        await asyncio.gather(*(self._read(session, address, peer) for address, peer in others.items()))
        pods = 1 + sum(peer.process != self._process for peer in others.values())
        silent_pods = sum(peer.silent for peer in others.values())
        self._quotas.set_share(1 - silent_pods / pods)

    async def _report(self, request: Request) -> Response:
        if not (self.token and ApiKey(self.token).admits(request.headers.get("authorization", ""))):
            return Response(status_code=HTTPStatus.FORBIDDEN)
        report = _Report(process=self._process, accounts=self._quotas.accounts())
        return Response(report.model_dump_json(), media_type="application/json")

    async def _read(self, session: aiohttp.ClientSession, address: str, peer: _Peer) -> None:
        headers = {"authorization": f"Bearer {self.token}"}
        try:
            async with session.get(
                f"http://{address}{ACCOUNTS_PATH}", headers=headers, allow_redirects=False, raise_for_status=True
            ) as response:
                report = _Report.model_validate_json(await response.read())
        except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
            if not peer.silent and self._clock() - peer.heard_at >= SILENCE_S:
                peer.silent = True
                cause = str(error) or type(error).__name__
                log.warning("cannot read the usage at %s, so it is left an even share of each rate: %s", address, cause)
            return
        if report.process != self._process:
            # What a silent pod used has been paid for by the slower refill.
            continues = report.process == peer.process and not peer.silent
            self._quotas.follow(peer.accounts if continues else {}, report.accounts)
        peer.heard_at = self._clock()
        peer.process = report.process
        peer.accounts = report.accounts
        peer.silent = False

"""An engine's connections to its draft workers. Each has a thread, so that no step waits for the network."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import TYPE_CHECKING

import grpc

from specfleet_api.proto.specfleet_pb2_grpc import DraftingStub
from specfleet_engine.server.draft_worker.convert import KEEPALIVE, read_answer, read_greeting, write_ask
from specfleet_engine.speculation.remote.protocol import DraftRequest, DraftResponse, WorkerInfo

if TYPE_CHECKING:
    from specfleet_engine.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FORGET_S = 30
"""A pod's address goes to another pod in time, which must not be sent the token. The operator names it again."""
_RETRY_S = 0.5
_OPTIONS = [*KEEPALIVE, ("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


class Stream:
    """A `Link`."""

    def __init__(self, greeting: WorkerInfo, asks: SimpleQueue[DraftRequest | None]) -> None:
        self.greeting, self._asks = greeting, asks
        self.answers: SimpleQueue[tuple[DraftResponse, float] | None] = SimpleQueue()

    def send(self, ask: DraftRequest) -> None:
        self._asks.put(ask)


class DraftWorkerClient:
    """Keeps one worker connected, until it is closed or gives up."""

    def __init__(self, address: str, token: str, tokenizer: Tokenizer, lasting: bool) -> None:
        self.stream: Stream | None = None
        self.closed = threading.Event()
        self._address, self._token, self._tokenizer, self._lasting = address, token, tokenizer, lasting
        self._channel: grpc.Channel | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="draft-link", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            if self._channel:
                self._channel.close()

    def _run(self) -> None:
        complaint, heard_at = "", time.monotonic()
        while not self.closed.is_set():
            asks: SimpleQueue[DraftRequest | None] = SimpleQueue()
            try:
                self._converse(asks)
                cause = "it has stopped"
            except grpc.RpcError as error:
                cause = error.code().name
            except ValueError as error:
                cause = str(error)
            asks.put(None)
            stream, self.stream = self.stream, None
            if stream:
                stream.answers.put(None)
                heard_at = time.monotonic()
            if (stream or cause != complaint) and not self.closed.is_set():
                log.warning("The draft worker at %s is of no use: %s.", self._address, complaint := cause)
            if not self._lasting and time.monotonic() - heard_at > FORGET_S:
                self.closed.set()
            self.closed.wait(_RETRY_S)

    def _converse(self, asks: SimpleQueue[DraftRequest | None]) -> None:
        with self._lock:
            if self.closed.is_set():
                return
            channel = self._channel = grpc.insecure_channel(self._address, _OPTIONS)
        with channel:
            credentials = (("authorization", f"Bearer {self._token}"),)
            for message in DraftingStub(channel).Propose(map(write_ask, _until_none(asks)), metadata=credentials):
                if self.stream:
                    self.stream.answers.put((read_answer(message, self._tokenizer.size), time.monotonic()))
                elif (greeting := read_greeting(message.greeting)).vocabulary != self._tokenizer.digest:
                    raise ValueError("its draft has another tokenizer than the target")
                else:
                    self.stream = Stream(greeting, asks)
                    log.info("Connected to the draft worker at %s.", self._address)


def _until_none(asks: SimpleQueue[DraftRequest | None]) -> Iterator[DraftRequest]:
    while (ask := asks.get()) is not None:
        yield ask

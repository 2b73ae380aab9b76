"""An engine's gRPC client for one draft worker."""

import logging
import threading
import time
from queue import SimpleQueue

import grpc

from specfleet_api.proto.specfleet_pb2_grpc import DraftingStub
from specfleet_engine.server.draft_messages import KEEPALIVE, read_response, read_worker_info, write_request
from specfleet_engine.speculation.remote.protocol import DraftRequest, DraftResponse, WorkerInfo
from specfleet_engine.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_GIVE_UP_S = 30
"""A client stops dialling a worker that has been away this long, until the operator names it again.

A pod's address is reused in time, and the new pod must not be sent the token.
"""
_RETRY_S = 0.5
_CHANNEL_OPTIONS = [*KEEPALIVE, ("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]

_RequestQueue = SimpleQueue[DraftRequest | None]
"""None ends the call."""


class GrpcConnection:
    """The `WorkerConnection` for one `Propose` call."""

    def __init__(self, info: WorkerInfo, requests: _RequestQueue) -> None:
        self.info = info
        self.responses: SimpleQueue[tuple[DraftResponse, float] | None] = SimpleQueue()
        self._requests = requests

    def send(self, request: DraftRequest) -> None:
        self._requests.put(request)


class DraftWorkerClient:
    """Keeps one worker connected, on a thread of its own, so that no step waits for the network."""

    def __init__(self, address: str, token: str, tokenizer: Tokenizer, static: bool) -> None:
        """A `static` address comes from a flag and not from the operator, so the client never gives up on it."""
        self.connection: GrpcConnection | None = None
        self.closed = threading.Event()
        self._address = address
        self._token = token
        self._tokenizer = tokenizer
        self._static = static
        self._channel: grpc.Channel | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="draft-client", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            if self._channel:
                self._channel.close()

    def _run(self) -> None:
        logged_cause = ""
        connected_at = time.monotonic()
        while not self.closed.is_set():
            requests: _RequestQueue = SimpleQueue()
            try:
                self._call(requests)
                cause = "it has stopped"
            except grpc.RpcError as error:
                cause = error.code().name
            except ValueError as error:
                cause = str(error)
            requests.put(None)
            lost = self.connection
            self.connection = None
            if lost:
                lost.responses.put(None)
                connected_at = time.monotonic()
            if (lost or cause != logged_cause) and not self.closed.is_set():
                log.warning("The draft worker at %s is of no use: %s.", self._address, cause)
                logged_cause = cause
            if not self._static and time.monotonic() - connected_at > _GIVE_UP_S:
                self.closed.set()
            self.closed.wait(_RETRY_S)

    def _call(self, requests: _RequestQueue) -> None:
        """Makes one `Propose` call, and passes its responses on until it ends."""
        with self._lock:
            if self.closed.is_set():
                return
            channel = grpc.insecure_channel(self._address, _CHANNEL_OPTIONS)
            self._channel = channel
        with channel:
            credentials = (("authorization", f"Bearer {self._token}"),)
            messages = map(write_request, iter(requests.get, None))
            for message in DraftingStub(channel).Propose(messages, metadata=credentials):
                if self.connection:
                    self.connection.responses.put((read_response(message, self._tokenizer.size), time.monotonic()))
                    continue
                info = read_worker_info(message.worker_info)
                if info.tokenizer_digest != self._tokenizer.digest:
                    raise ValueError("its draft has another tokenizer than the target")
                self.connection = GrpcConnection(info, requests)
                log.info("Connected to the draft worker at %s.", self._address)

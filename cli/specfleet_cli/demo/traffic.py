"""Clients that send requests to the engine pods, one after another."""

import itertools
import json
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterator

import httpx

from specfleet_api.settings import HTTP_PORT
from specfleet_cli.demo.workloads import CODE, Workload

_RATE_WINDOW_S = 8
"""Throughput is the mean over this many seconds."""


class StreamError(Exception):
    """A streamed reply carried an error, or ended early."""


class DemoClients:
    """A changing number of clients, each a thread that sends one request after another.

    The local cluster routes no Service, so each request goes straight to the pod with the fewest in flight.
    """

    def __init__(self, model: str) -> None:
        self.addresses: list[str] = []
        """The addresses of the ready pods. The caller keeps them current."""
        self.answered: Counter[str] = Counter()
        """The completed requests, by the pod's address."""
        self.failure: str | None = None
        """Describes the latest request that failed, if any has."""
        self._model = model
        self._workload = CODE
        self._wanted_clients = 0
        self._http = httpx.Client(trust_env=False, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))
        self._clients: dict[int, threading.Thread] = {}
        self._in_flight: Counter[str] = Counter()
        self._arrivals: deque[tuple[float, int]] = deque(maxlen=10_000)
        """For each recent chunk, when it arrived and how many tokens it held."""
        self._request_numbers = itertools.count()
        self._lock = threading.Lock()

    def set_load(self, workload: Workload, clients: int) -> None:
        """Sets what is sent and by how many clients. A client that is running first finishes its request."""
        with self._lock:
            self._workload = workload
            self._wanted_clients = clients
            for index in set(range(clients)) - self._clients.keys():
                self._clients[index] = threading.Thread(target=self._run_client, args=(index,), daemon=True)
                self._clients[index].start()

    def stop(self) -> None:
        self.set_load(self._workload, 0)

    @property
    def idle(self) -> bool:
        return not self._clients

    def tokens_per_s(self) -> float:
        with self._lock:
            since = time.monotonic() - _RATE_WINDOW_S
            return sum(count for at, count in self._arrivals if at > since) / _RATE_WINDOW_S

    def stream(self, address: str, workload: Workload, number: int) -> Iterator[str]:
        """Sends one request, and yields the pieces of its reply. `number` picks the prompt and the seed."""
        body = {
            "model": self._model,
            # Each request has a cache scope of its own, or n-gram lookup would draft its answer from an earlier one.
            # A salt also keeps the reply from being captured.
            "user" if workload.may_be_captured else "cache_salt": uuid.uuid4().hex,
            "messages": [{"role": "user", "content": workload.prompt(number)}],
            "temperature": workload.temperature,
            "max_tokens": workload.max_tokens,
            "seed": number,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        counted_tokens = 0
        url = httpx.URL(scheme="http", host=address, port=HTTP_PORT, path="/v1/chat/completions")
        with self._http.stream("POST", url, json=body) as response:
            response.raise_for_status()
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if not line.startswith("data: "):
                    continue
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise StreamError(chunk["error"]["message"])
                usage = chunk.get("usage")
                if usage:
                    with self._lock:
                        self._arrivals.append((time.monotonic(), usage["completion_tokens"] - counted_tokens))
                    counted_tokens = usage["completion_tokens"]
                yield "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
        raise StreamError("the stream ended early")

    def _run_client(self, index: int) -> None:
        while True:
            with self._lock:
                if index >= self._wanted_clients:
                    del self._clients[index]
                    return
                address = min(self.addresses, key=lambda address: self._in_flight[address], default=None)
            if not (address and self._request(address)):
                time.sleep(0.5)

    def _request(self, address: str) -> bool:
        """Sends one request and reads its whole reply. Returns whether it was answered."""
        self._count(self._in_flight, address, 1)
        try:
            for _ in self.stream(address, self._workload, next(self._request_numbers)):
                pass
            self._count(self.answered, address, 1)
            return True
        except (httpx.HTTPError, StreamError, ValueError) as error:
            # A pod that began to stop since the last poll turns new requests away. The next try finds another.
            draining = isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 503
            if not (draining or isinstance(error, httpx.ConnectError)):
                self.failure = f"a request to {address} failed: {str(error) or type(error).__name__}"
            return False
        finally:
            self._count(self._in_flight, address, -1)

    def _count(self, counter: Counter[str], address: str, change: int) -> None:
        with self._lock:
            counter[address] += change

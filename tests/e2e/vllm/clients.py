"""Clients of a resource's Service, which check each greedy reply against plain vLLM's."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from specfleet_api.kube.conditions import is_ready
from specfleet_cli.demo.workloads import CODE
from tests.support.deployment import addresses_of

PROMPTS = CODE.prompts
REPLY_TOKENS = 40
HOT = 2
"""A temperature at which the target hardly ever draws the draft's choice."""
_PAUSE_S = 0.1
"""Between a client's requests, which leaves starting pods some of the machine."""


def ready_addresses(pods):
    return addresses_of(pod for pod in pods if is_ready(pod["status"]))


def endpoints(chat):
    """Where a real cluster would route the Service."""
    selector = ",".join(map("=".join, chat.get("service", chat.name)["spec"]["selector"].items()))
    return ready_addresses(chat.items("pods", "-l", selector))


def text(chat, address, prompt, temperature=0, **options):
    chunks = chat.complete(address, prompt, max_tokens=REPLY_TOKENS, temperature=temperature, stream=True, **options)
    assert chunks[-1].choices[0].finish_reason == "length"
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def texts(chat, address, **options):
    """The reply to each prompt, which is greedy unless `options` say otherwise."""
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return dict(zip(PROMPTS, pool.map(lambda prompt: text(chat, address, prompt, **options), PROMPTS), strict=True))


class Load:
    """Clients that stream one reply after another, and never try a request again."""

    def __init__(self, chat, expected):
        self.temperature = 0
        self.answered = 0
        self._chat = chat
        self._expected = expected
        self._prompts = itertools.cycle(PROMPTS)
        self._senders = []

    @contextmanager
    def running(self, clients):
        """Fails if a request does, or if a greedy reply is not the expected one."""
        stop = threading.Event()
        with ThreadPoolExecutor(clients) as pool:
            self._senders = [pool.submit(self._send, stop) for _ in range(clients)]
            try:
                yield
            finally:
                stop.set()
        self.check()

    def check(self):
        """Raises the error of any client that has failed."""
        for sender in self._senders:
            if sender.done():
                sender.result()

    def _send(self, stop):
        while not stop.is_set():
            prompt = next(self._prompts)
            temperature = self.temperature
            addresses = endpoints(self._chat)
            assert addresses, "the Service has no ready pod"
            reply = text(self._chat, random.choice(addresses), prompt, temperature)
            assert temperature or reply == self._expected[prompt]
            self.answered += 1
            time.sleep(_PAUSE_S)

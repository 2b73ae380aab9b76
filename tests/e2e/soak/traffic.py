"""Mixed traffic that knows the right answer to each request."""

import itertools
import json
import random
import re
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import httpx

from tests.e2e.soak.slow_clients import HANG_S, STALLS, stall
from tests.support.engine import ask, build, solo

MAX_LEN = 512
"""Every request but `Catalogue.long` fits this."""
LONG_LEN = 768
"""`maxModelLen`, until a rollout lowers it to `MAX_LEN`."""
_MALFORMED = (b"", b"{", b"[]", b"\xff\xfe", b'{"prompt": {}}', b'{"prompt": "a", "top_p": 7}', b"[" * 5000)
KINDS = {"streamed": 8, "whole": 6, "cancelled": 3, "over-long": 1, "malformed": 2}

_FORCED = {
    "type": "object",
    "properties": {"flag": {"type": "boolean"}, "zeros": {"type": "array", "minItems": 10000, "items": {"const": 0}}},
    "required": ["flag", "zeros"],
}
_SEEDED = {"temperature": 0.8, "seed": 1, "ignore_eos": True}
HEAVY = {
    "forced tokens": _SEEDED | {"prompt": "Fill", "n": 24, "max_tokens": 14, "schema": _FORCED},
    "many choices": _SEEDED | {"prompt": "word " * 80, "n": 128, "max_tokens": 3},
    "long prompt": _SEEDED | {"prompt": "long " * 100, "max_tokens": 8},
    "full pool": _SEEDED | {"prompt": "Go on", "n": 16, "max_tokens": 150},
    "too many logprobs": {"prompt": "word " * 100, "n": 128, "max_tokens": 1, "echo": True, "logprobs": 20},
}
"""Requests that could harm the others, at the size of the tiny model's context."""


class Case(NamedTuple):
    body: dict
    replies: list
    """For each choice, that of an engine which runs it alone, in float32 and without speculation. Empty for a 400."""


class Catalogue:
    """The requests to send, with their right answers."""

    def __init__(self, model, seed, size=96):
        rng = random.Random(seed)
        solve = partial(_solve, build(model))
        self.ordinary = []
        for number in range(size):
            prompt = f"Topic {number % 6}. " * rng.randint(1, 24) + f"Question {number}"
            sampling = {"temperature": 0.8, "seed": number} if number % 2 else {"temperature": 0}
            body = {"prompt": prompt, "max_tokens": rng.randint(1, 250), "ignore_eos": True} | sampling
            self.ordinary.append(solve(body))
        self.heavy = {kind: Case(body, []) if "echo" in body else solve(body) for kind, body in HEAVY.items()}
        self.long = solve(_SEEDED | {"prompt": "Once", "max_tokens": LONG_LEN - 10})


def _solve(engine, body):
    fields = {name: value for name, value in body.items() if name not in ("n", "schema")}
    if "schema" in body:
        fields["schema"] = json.dumps(body["schema"])
        response_format = {"type": "json_schema", "json_schema": {"name": "forced", "schema": body["schema"]}}
        body = {name: value for name, value in body.items() if name != "schema"} | {"response_format": response_format}
    return Case(body, solo(engine, [ask(**fields, choice=choice) for choice in range(body.get("n", 1))]))


class Traffic:
    """Clients of one server that count the outcomes, and note each wrong one in `problems`.

    Most send a mix of `KINDS`. One sends each of `HEAVY` in turn, and there is one for each of `STALLS`.
    """

    def __init__(self, ip, catalogue, seed, clients):
        self.ip = ip
        self.catalogue = catalogue
        self.outcomes = Counter()
        self.problems = []
        self._ordinary_clients = clients
        self._seeds = random.Random(f"{seed} {ip}")

    def clients(self):
        """Returns a function for each client, which runs until the event that it is given is set."""
        clients = [self._ordinary_client] * self._ordinary_clients + [self._heavy_client]
        clients += [partial(self._stalling_client, kind) for kind in STALLS]
        return [partial(client, random.Random(self._seeds.random())) for client in clients]

    def send_each_heavy(self):
        with httpx.Client(timeout=HANG_S, trust_env=False) as http:
            for kind, case in self.catalogue.heavy.items():
                self._post(http, kind, json.dumps(case.body), case.replies)

    def _ordinary_client(self, rng, stop):
        with httpx.Client(timeout=HANG_S, trust_env=False) as http:
            while not stop.wait(rng.expovariate(4)):
                [kind] = rng.choices(list(KINDS), list(KINDS.values()))
                self._count(kind, partial(self._send_ordinary, http, kind, rng))

    def _heavy_client(self, rng, stop):
        with httpx.Client(timeout=HANG_S, trust_env=False) as http:
            for sent, (kind, case) in enumerate(itertools.cycle(self.catalogue.heavy.items())):
                if stop.wait(rng.expovariate(0.5)) and sent >= len(HEAVY):
                    return
                body = case.body | {"stream": rng.random() < 0.5, "cache_salt": str(rng.random())}
                self._count(kind, partial(self._post, http, kind, json.dumps(body), case.replies))

    def _stalling_client(self, kind, rng, stop):
        leave = threading.Event()  # never set, so that the first stall is seen to its end
        while not stop.wait(rng.expovariate(1)):
            self._count(kind, partial(stall, self.ip, kind, leave))
            leave = stop

    def _count(self, kind, send):
        try:
            self.outcomes[send()] += 1
        except (AssertionError, httpx.HTTPError, OSError) as error:
            self.problems.append(f"{kind} at {self.ip}: {error!r:.400}")

    def _send_ordinary(self, http, kind, rng):
        body, replies = rng.choice(self.catalogue.ordinary)
        body = body | {"stream": kind != "whole", "cache_salt": rng.choice(["", "", str(rng.random())])}
        if kind == "over-long":
            body["prompt"] = "x" * rng.choice([LONG_LEN, 100 * LONG_LEN])
        content = rng.choice(_MALFORMED) if kind == "malformed" else json.dumps(body)
        return self._post(http, kind, content, [] if kind in ("over-long", "malformed") else replies)

    def _post(self, http, kind, content, replies):
        with http.stream("POST", f"http://{self.ip}:8000/v1/completions", content=content) as reply:
            if reply.status_code in (429, 503):
                assert not re.search("cut short|in a row", reply.read().decode()), reply.text
                return f"refused with {reply.status_code}"
            assert reply.status_code == (200 if replies else 400), reply.read()
            if kind == "cancelled":
                next(reply.iter_lines())
            elif "event-stream" in reply.headers["content-type"]:
                check_stream(reply.iter_lines(), replies)
            elif replies:
                _check(json.loads(reply.read())["choices"], replies)
        return kind


@contextmanager
def flowing(traffics):
    """Each heavy request is sent at least once, and each kind of stall is seen to its end."""
    stop = threading.Event()
    clients = [client for traffic in traffics for client in traffic.clients()]
    with ThreadPoolExecutor(len(clients)) as pool:
        running = [pool.submit(client, stop) for client in clients]
        try:
            yield
        finally:
            stop.set()
    for client in running:
        client.result()


def check_stream(lines, replies):
    *events, last = (line.removeprefix("data: ") for line in lines if line)
    assert last == "[DONE]", last
    _check([choice for event in events for choice in json.loads(event)["choices"]], replies)


def _check(pieces, replies):
    by_choice = defaultdict(list)
    for piece in pieces:
        by_choice[piece["index"]].append(piece)
    assert len(by_choice) == len(replies), sorted(by_choice)
    for index, expected in enumerate(replies):
        got = "".join(piece["text"] for piece in by_choice[index]), by_choice[index][-1]["finish_reason"]
        assert got == (expected.text, expected.finish_reason), (index, got, expected.text)

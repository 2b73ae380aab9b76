"""Mixed traffic that knows the right answer to each request."""

import json
import random
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from tests.support.engine import ask, build, solo

MAX_LEN = 512
HANG_S = 150
_MALFORMED = (b"", b"{", b"[]", b"\xff\xfe", b'{"prompt": {}}', b'{"prompt": "a", "top_p": 7}', b"[" * 5000)
KINDS = {"streamed": 8, "whole": 6, "cancelled": 3, "over-long": 1, "malformed": 2}


def catalogue(model, seed, size=96):
    """Bodies, each with the reply of an engine that runs it alone, in float32 and without speculation."""
    rng = random.Random(seed)
    bodies = []
    for number in range(size):
        prompt = f"Topic {number % 6}. " * rng.randint(1, 24) + f"Question {number}"
        sampling = {"temperature": 0.8, "seed": number} if number % 2 else {"temperature": 0}
        bodies.append({"prompt": prompt, "max_tokens": rng.randint(1, 250), "ignore_eos": True} | sampling)
    return list(zip(bodies, solo(build(model), [ask(**body) for body in bodies]), strict=True))


class Traffic:
    """Clients that send a mix of `KINDS`, count the outcomes, and note each wrong reply in `problems`."""

    def __init__(self, url, cases, seed):
        self.url = f"{url}/v1/completions"
        self.cases = cases
        self.seed = seed
        self.outcomes = Counter()
        self.problems = []

    @contextmanager
    def flowing(self, clients):
        stop = threading.Event()
        with ThreadPoolExecutor(clients) as pool:
            running = [pool.submit(self._client, random.Random(f"{self.seed} {n}"), stop) for n in range(clients)]
            try:
                yield
            finally:
                stop.set()
        for client in running:
            client.result()

    def _client(self, rng, stop):
        with httpx.Client(timeout=HANG_S, trust_env=False) as http:
            while not stop.wait(rng.expovariate(4)):
                [kind] = rng.choices(list(KINDS), list(KINDS.values()))
                try:
                    self.outcomes[self._send(http, kind, rng)] += 1
                except (AssertionError, httpx.HTTPError) as error:
                    self.problems.append(f"{kind}: {error!r:.400}")

    def _send(self, http, kind, rng):
        body, expected = rng.choice(self.cases)
        body = body | {"stream": kind != "whole", "cache_salt": rng.choice(["", "", str(rng.random())])}
        if kind == "over-long":
            body["prompt"] = "x" * rng.choice([MAX_LEN, 100 * MAX_LEN])
        content = rng.choice(_MALFORMED) if kind == "malformed" else json.dumps(body)
        with http.stream("POST", self.url, content=content) as reply:
            if reply.status_code in (429, 503):
                assert not re.search("cut short|in a row", reply.read().decode()), reply.text
                return f"refused with {reply.status_code}"
            assert reply.status_code == (400 if kind in ("over-long", "malformed") else 200), reply.read()
            if kind == "whole":
                _check(json.loads(reply.read())["choices"], expected)
            elif kind == "cancelled":
                next(reply.iter_lines())
            elif kind == "streamed":
                *events, last = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
                assert last == "[DONE]", last
                _check([json.loads(event)["choices"][0] for event in events], expected)
        return kind


def _check(choices, expected):
    got = "".join(choice["text"] for choice in choices), choices[-1]["finish_reason"]
    assert got == (expected.text, expected.finish_reason), (got, expected.text)

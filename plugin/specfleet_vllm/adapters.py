"""Keeps the LoRA adapters that the server offers in step with a list. The JSON is that of `specfleet_api.adapters`."""

import asyncio
import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from specfleet_vllm import failures

MAX_ADAPTERS = 64
_NAME = re.compile(r"[A-Za-z0-9][-A-Za-z0-9._:/]{0,127}")
_FIRST_RETRY_S = 5
_LAST_RETRY_S = 300
"""The wait before a failed adapter is tried again doubles from the first of these to the last."""
_ERROR_CHARS = 1000


class Choice(NamedTuple):
    """An adapter's name, and its hub id, folder or URL."""

    name: str
    model: str
    revision: str | None = None


def read_choices(text: str) -> list[Choice]:
    """Unknown keys are ignored, so that an older pod can serve under a newer operator. Raises ValueError."""
    try:
        choices = [Choice(each["name"], each["model"], each.get("revision")) for each in json.loads(text)]
        sound = all(
            _NAME.fullmatch(name) and model.strip() and (revision or "").isprintable()
            for name, model, revision in choices
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        sound = False
    if not sound:
        raise ValueError(f'{text!r:.200} is not a list such as [{{"name": "sql", "model": "org/sql-lora"}}]')
    if not len({choice.name for choice in choices}) == len(choices) <= MAX_ADAPTERS:
        raise ValueError(f"there may be at most {MAX_ADAPTERS} adapters, each with a name of its own")
    return choices


def required_names(text: str) -> set[str]:
    """Names the adapters without which the server does not start, in a list that `read_choices` accepts."""
    return {each["name"] for each in json.loads(text) if each.get("required")}


class Loader(Protocol):
    """The server's side. `lora.py` has vLLM's."""

    def attach(self, vllm_app: Any) -> None: ...

    async def load(self, choice: Choice) -> Any:
        """Loads an adapter, which no request gets until it is offered."""

    def offer(self, name: str, adapter: Any) -> None:
        """Gives new requests for `name` what `load` has returned, or with None, 404. Running ones keep theirs."""


@dataclass
class _Attempt:
    """An adapter that is wanted, and has yet to load."""

    choice: Choice
    state: str = "loading"
    error: str = ""
    task: "asyncio.Task[None] | None" = None


class Adapters:
    """Loads, replaces and removes adapters while the server serves. It belongs to the event loop."""

    def __init__(
        self,
        loader: Loader,
        first: Sequence[Choice],
        *,
        list_wait_s: float = 0,
        required: Collection[str] = (),
        stop: Callable[[], None] = lambda: None,
    ) -> None:
        """With `list_wait_s`, the server is not ready until it has been sent a list, or that long has passed.

        `first` was read when the process started, and vLLM takes no call in the minutes that it then loads for.
        If an adapter that is named in `required` does not load, `failure` is set and `stop` is called.
        """
        self._loader = loader
        self._first = first
        self._list_wait_s = list_wait_s
        self._required = required
        self._stop = stop
        self._was_sent_list = asyncio.Event()
        self._serving: dict[str, Choice] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._settled = asyncio.Event()
        """Set while every wanted adapter has had its first try."""
        self.ready = False
        self.failure: failures.Failure | None = None

    def start(self, vllm_app: Any) -> None:
        self._loader.attach(vllm_app)
        self._follow(self._first)
        self._starting = asyncio.create_task(self._turn_ready())

    def set(self, choices: Sequence[Choice]) -> None:
        """Starts to make these the server's adapters. One that is replaced serves until its successor has loaded."""
        self._follow(choices)
        self._was_sent_list.set()

    @property
    def pending(self) -> list[str]:
        """The names that cannot be served yet, and soon may be."""
        return [name for name, each in self._attempts.items() if each.state != "failed" and name not in self._serving]

    def series(self) -> Iterator[dict[str, str]]:
        """The labels of each `specfleet_adapter_info`. A scrape may come from another thread."""
        attempts = list(self._attempts.values())
        for each in (*(_Attempt(choice, "loaded") for choice in list(self._serving.values())), *attempts):
            name, model, revision = each.choice
            yield {"name": name, "model": model, "revision": revision or "", "state": each.state, "error": each.error}

    def _follow(self, choices: Sequence[Choice]) -> None:
        wanted = {choice.name: choice for choice in choices}
        for name in self._serving.keys() - wanted.keys():
            self._loader.offer(name, None)
            del self._serving[name]
        for name, attempt in list(self._attempts.items()):
            if attempt.task and attempt.choice != wanted.get(name):
                attempt.task.cancel()
                del self._attempts[name]
        for name, choice in wanted.items():
            if self._serving.get(name) != choice and name not in self._attempts:
                self._attempts[name] = _Attempt(choice)
                self._attempts[name].task = asyncio.create_task(self._load(self._attempts[name]))
        self._update_settled()

    async def _load(self, attempt: _Attempt) -> None:
        choice = attempt.choice
        delay_s = _FIRST_RETRY_S
        while True:
            try:
                adapter = await self._loader.load(choice)
                break
            except Exception as error:  # vLLM passes on whatever its loader has raised.
                failure = failures.explain(error)
            attempt.state = "retrying" if failure.exit_status == failures.EXIT_TRY_AGAIN else "failed"
            attempt.error = failure.cause[:_ERROR_CHARS]
            print(f"specfleet: cannot load adapter {choice.name}: {attempt.error}", flush=True)
            self._update_settled()
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, _LAST_RETRY_S)
        self._loader.offer(choice.name, adapter)
        self._serving[choice.name] = choice
        del self._attempts[choice.name]
        self._update_settled()

    def _update_settled(self) -> None:
        if any(attempt.state == "loading" for attempt in self._attempts.values()):
            self._settled.clear()
        else:
            self._settled.set()

    async def _turn_ready(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._list_wait_s):
                await self._was_sent_list.wait()
        await self._settled.wait()
        for name, attempt in self._attempts.items():
            if name in self._required and name not in self._serving:
                exit_status = failures.EXIT_TRY_AGAIN if attempt.state == "retrying" else failures.EXIT_CANNOT_START
                self.failure = failures.Failure(exit_status, f"cannot load adapter {name}: {attempt.error}")
                self._stop()
                return
        self.ready = True

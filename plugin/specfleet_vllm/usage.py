"""Tells an endpoint the tokens of a request whose reply has not: its client has left, or it runs in the background.

The header and the path are in `specfleet_store.tenants`. `compatibility.py` lists the private names in use.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from specfleet_vllm import compatibility

_KEPT_S = 30
"""How long a request's count outlives it."""
_WAIT_S = 2
"""How long a question waits for the request to end. It then gets 202, with the count so far."""
_START_S = 5
"""A request in the background reaches the engine after its reply, and is given this long for it."""
_POLL_S = 0.05


@dataclass
class _Tally:
    prompt_tokens: int = 0
    ended_tokens: int = 0
    """The output of the engine's requests that have ended."""
    running: list[Any] = field(default_factory=list)
    """vLLM's `RequestState` of each of the others."""
    replied_at: float | None = None


_current: ContextVar[_Tally | None] = ContextVar("tally", default=None)


class UsageLedger:
    """Counts where vLLM keeps each request's tokens, since one that is not streamed shows none until its end."""

    def __init__(self, vllm_package: Path) -> None:
        self._vllm_package = vllm_package
        self._states: dict[str, Any] | None = None
        self._tallies: dict[str, _Tally] = {}

    def start(self, vllm_app: Any) -> None:
        change = compatibility.first_change(self._vllm_package, compatibility.USAGE_RELIANCES)
        if change:
            print(f"specfleet: an endpoint must estimate the tokens of clients that leave: {change}", flush=True)
            return
        processor = vllm_app.state.engine_client.output_processor
        stock_add = processor.add_request
        states = processor.request_states
        self._states = states

        def add_request(request: Any, *positional: Any, **keywords: Any) -> None:
            is_new = request.request_id not in states
            stock_add(request, *positional, **keywords)
            tally = _current.get()
            if tally and is_new:
                state = states[request.request_id]
                tally.running.append(state)
                if not state.request_index:  # The further choices share its prompt.
                    tally.prompt_tokens += state.prompt_len

        processor.add_request = add_request

    @contextmanager
    def request(self, usage_id: str) -> Iterator[None]:
        """Counts all that vLLM does within it, and in the tasks that it starts there, unless the id is empty."""
        tally = _Tally() if usage_id and self._states is not None else None
        if tally:
            self._tallies[usage_id] = tally
        token = _current.set(tally)
        try:
            yield
        finally:
            _current.reset(token)
            if tally:
                tally.replied_at = time.monotonic()
                self._forget_later(usage_id, tally)

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The route USAGE_PATH/ID."""
        tally = self._tallies.get(scope["path"].rpartition("/")[2])
        response = Response(status_code=HTTPStatus.NOT_FOUND)
        if tally:
            deadline = time.monotonic() + _WAIT_S
            while not self._has_ended(tally) and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_S)
            status = HTTPStatus.OK if self._has_ended(tally) else HTTPStatus.ACCEPTED
            reply_tokens = tally.ended_tokens + sum(map(_output_tokens, tally.running))
            usage = {"prompt_tokens": tally.prompt_tokens, "completion_tokens": reply_tokens}
            response = JSONResponse({"usage": usage}, status)
        await response(scope, receive, send)

    def _has_ended(self, tally: _Tally) -> bool:
        """It also lets go of the states that have ended, which hold their prompts."""
        assert self._states is not None
        running = []
        for state in tally.running:
            if self._states.get(state.request_id) is state:
                running.append(state)
            else:
                tally.ended_tokens += _output_tokens(state)
        tally.running = running
        if running or tally.replied_at is None:
            return False
        return bool(tally.prompt_tokens) or time.monotonic() - tally.replied_at > _START_S

    def _forget_later(self, usage_id: str, tally: _Tally) -> None:
        loop = asyncio.get_running_loop()
        if self._has_ended(tally):
            loop.call_later(_KEPT_S, self._tallies.pop, usage_id, None)
        else:
            loop.call_later(_WAIT_S, self._forget_later, usage_id, tally)


def _output_tokens(state: Any) -> int:
    return int(state.detokenizer.num_output_tokens()) if state.detokenizer else 0

"""Withholds service while the target's score is above the policy's limit."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import Metric
from prometheus_client.registry import Collector

from specfleet_api import metrics as names
from specfleet_api.policy import Policy
from specfleet_engine.server.metrics import engine_gauge
from specfleet_store.bits_per_byte import withheld_message

if TYPE_CHECKING:
    from specfleet_engine.core.engine import Engine

log = logging.getLogger(__name__)


class TargetCheck(Collector):
    """Decides when the engine may begin to serve. Once it may, no limit stops it."""

    def __init__(self, model_name: str) -> None:
        self.passed = asyncio.Event()
        self.obstacle = ""
        """Why the engine takes no request although it has loaded, if that is so."""
        self._model_name = model_name
        self._bits_per_byte: float | None = None

    def score(self, engine: Engine) -> Engine:
        """Scores an engine that has just loaded, on its thread, and returns it."""
        from specfleet_engine.core.target_score import bits_per_byte  # It imports torch.

        self._bits_per_byte = bits_per_byte(engine)
        if self._bits_per_byte is not None:
            log.info("The target scores %.3f bits per byte.", self._bits_per_byte)
        return engine

    def judge(self, policy: Policy) -> None:
        """Call it on the event loop with each policy, from when the engine has loaded."""
        if self.passed.is_set() or self._bits_per_byte is None or policy.admits(self._bits_per_byte):
            self.obstacle = ""
            self.passed.set()
            return
        obstacle = withheld_message(self._bits_per_byte, policy.max_bits_per_byte)
        if obstacle != self.obstacle:
            log.warning("warning: %s", obstacle)
        self.obstacle = obstacle

    def collect(self) -> Iterator[Metric]:
        if not (self.obstacle or self.passed.is_set()):
            return
        if self._bits_per_byte is not None:
            yield engine_gauge(self._model_name, names.BITS_PER_BYTE, "The target's score.", self._bits_per_byte)
        text = "Whether that score keeps the replica from serving."
        yield engine_gauge(self._model_name, names.WITHHELD, text, int(bool(self.obstacle)))

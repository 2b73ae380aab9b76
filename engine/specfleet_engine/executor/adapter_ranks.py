"""Puts LoRA adapters into the target's slots, on every rank.

Only the leader reads an adapter's files. It sends the workers the matrices beside their passes, one module at a time,
so that filling a slot between two steps takes only a short command.
"""

from collections.abc import Collection
from typing import Any

import torch

from specfleet_engine.executor.leader import Leader
from specfleet_engine.loader.peft_adapter import AdapterWeights, to_bytes
from specfleet_engine.models.llama import Llama
from specfleet_engine.models.lora import Adapter, LoraMatrices


class AdapterRanks:
    """The leader's side, and all there is with a single rank. `target` must have room for adapters."""

    def __init__(self, target: Llama, leader: Leader | None) -> None:
        assert target.lora
        self.lora = target.lora
        self.dtype = target.table.dtype
        self._leader = leader

    def share(self, adapter: AdapterWeights, others: Collection[str]) -> None:
        """Has the workers hold this adapter, and of the earlier ones only those with the digests `others`.

        Any thread may call it, but only one at a time. A worker that lags loses nothing that it needs for a slot,
        since it takes up a question only after running the commands that were sent before.
        """
        leader = self._leader
        if leader is None:
            return
        leader.answers(leader.ask("adapter", "keep_only", list(others)))
        for module, (a, b) in adapter.matrices.items():
            leader.answers(leader.ask("adapter", "add", adapter.digest, module, len(a), to_bytes(a), to_bytes(b)))

    def fill(self, slot: int, adapter: AdapterWeights) -> None:
        """Overwrites a slot with an adapter that has been shared. It belongs between two steps."""
        if self._leader:
            self._leader.send("adapter", slot, adapter.digest)
        self.lora.load(slot, adapter.matrices)


class WorkerAdapters:
    """A worker's side."""

    def __init__(self, target: Llama) -> None:
        self._target = target
        self._by_digest: dict[str, Adapter] = {}

    def answer(self, verb: str, *arguments: Any) -> None:
        if verb == "keep_only":
            self._by_digest = {digest: self._by_digest[digest] for digest in arguments[0]}
            return
        digest, module, rank, *data = arguments
        a, b = (torch.frombuffer(bytearray(each), dtype=self._target.table.dtype) for each in data)
        self._by_digest.setdefault(digest, {})[module] = LoraMatrices(a.view(rank, -1), b.view(-1, rank))

    def fill(self, slot: int, digest: str) -> None:
        assert self._target.lora
        self._target.lora.load(slot, self._by_digest[digest])

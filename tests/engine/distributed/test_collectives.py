"""Sums over gloo, with a thread for each rank."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from specfleet_api.settings import EngineSettings
from specfleet_engine.distributed.collectives import Collectives

RANKS = 3


@dataclass
class ThreadRankGroup:
    """A `RankGroup` whose ranks are threads."""

    rank: int
    values: list
    barrier: threading.Barrier

    def wait_for_ranks(self):
        return "127.0.0.1"

    def all_gather_object(self, value):
        self.values[self.rank] = value
        self.barrier.wait(60)
        return self.values


def test_a_row_has_the_same_sum_wherever_it_lies_in_the_batch():
    parts = torch.randn(RANKS, 1, 512, generator=torch.Generator().manual_seed(0))
    shared = [None] * RANKS, threading.Barrier(RANKS)

    def total(rank):
        process_group = Collectives(
            EngineSettings("model", tensor_parallel=RANKS), ThreadRankGroup(rank, *shared), torch.device("cpu")
        )
        rows = parts[rank].repeat(12, 1)
        process_group.all_reduce(rows)
        return rows

    with ThreadPoolExecutor(RANKS) as pool:
        sums = torch.cat([*pool.map(total, range(RANKS))])
    assert torch.equal(sums, (parts[0] + parts[1] + parts[2]).expand_as(sums))

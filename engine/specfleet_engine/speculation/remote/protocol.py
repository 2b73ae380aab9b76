"""What a target and a draft worker say to each other, as plain data. specfleet.proto explains the fields."""

from enum import IntEnum
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from specfleet_api.generation import Sampling
from specfleet_engine.kernels.forward_batch import TopK


class RequestKind(IntEnum):
    DRAFT = 0
    READ = 1
    REPLAY = 2


class SequenceInit(NamedTuple):
    sampling: Sampling
    prompt_tokens: int
    salt: str | None


class SequenceDelta(NamedTuple):
    sequence: int
    tokens: list[int]
    opening: SequenceInit | None
    depth: int
    rate: float


class DraftRequest(NamedTuple):
    """One without questions gets no answer."""

    number: int
    kind: RequestKind
    questions: list[SequenceDelta]
    forget: tuple[int, ...] = ()
    floor: float = 0
    price: float = 0


class DraftNode(NamedTuple):
    parent: int
    token: int
    choices: TopK


class DraftResponse(NamedTuple):
    number: int
    trees: list[list[DraftNode]]
    seconds: float
    pace: float


class WorkerInfo(NamedTuple):
    vocabulary: str
    max_len: int
    sizes: list[int]
    seconds: list[float]


class WorkerConnection(Protocol):
    """One connection to a worker. The worker's state lasts as long as it does."""

    greeting: WorkerInfo
    answers: SimpleQueue[tuple[DraftResponse, float] | None]
    """Each with when it came, on the monotonic clock. None ends them."""

    def send(self, ask: DraftRequest) -> None:
        """Never waits."""

"""Turns each step's new tokens into chunks of text."""

from collections.abc import Iterable, Mapping
from functools import partial

from specfleet_api.generation import Chunk, Logprob
from specfleet_engine.core.overlap import Overlap
from specfleet_engine.scheduling.batch import StepOutputs, VerifyResult
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.scheduling.sequence_errors import SequenceErrors


class OutputProcessor:
    """Detokenises while the device runs the next pass, and holds the chunks until they are taken."""

    def __init__(self, overlap: Overlap, errors: SequenceErrors) -> None:
        self._overlap = overlap
        self._errors = errors
        self._chunks: list[Chunk] = []

    def add(self, result: VerifyResult, outputs: StepOutputs) -> None:
        """Makes a chunk for each sequence with new tokens. A reply's first and last are made at once."""
        urgent = dict.fromkeys(outputs.started + outputs.finished)
        others = [sequence for sequence in outputs.sequences if sequence not in urgent] if urgent else outputs.sequences
        self._overlap.defer(partial(self.make_chunks, others, result.logprobs))
        self.make_chunks(urgent, result.logprobs)

    def take(self) -> list[Chunk]:
        chunks = self._chunks
        self._chunks = []
        return chunks

    def discard(self, request_id: str) -> None:
        """Drops a request's chunks, so that none is taken for that of a later request with the same id."""
        self._overlap.run()
        self._chunks = [chunk for chunk in self._chunks if chunk.request_id != request_id]

    def make_chunks(self, sequences: Iterable[Sequence], logprobs: Mapping[Sequence, tuple[Logprob, ...]]) -> None:
        for sequence in sequences:
            try:
                self._chunks.append(sequence.take_chunk(logprobs.get(sequence, ())))
            except Exception as error:
                self._errors.report(sequence, error)

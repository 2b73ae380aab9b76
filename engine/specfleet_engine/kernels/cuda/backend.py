"""The entry point of the cuda back end."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch

from specfleet_api.policy import K_LIMIT
from specfleet_engine.kernels import quantised
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.moves import MAX_LAUNCH_MOVES, MoveQueue
from specfleet_engine.kernels.cuda.pages import GroupViews, move_slots
from specfleet_engine.kernels.cuda.program import CudaProgram
from specfleet_engine.kernels.cuda.sampling import (
    MAX_TOP_K,
    ORIGIN,
    PROBABILITIES,
    RECORD,
    SAMPLING_LENGTH,
    Sampler,
    branch,
)
from specfleet_engine.kernels.cuda.transfer import DownloadBuffer, UploadBuffer
from specfleet_engine.kernels.forward_batch import BeamSearch, Branches, Choices, ForwardBatch
from specfleet_engine.kernels.interface import Forward, KvCache, gpu_scored_rows
from specfleet_engine.kernels.quantised import Compact
from specfleet_engine.util.arrays import Ints, ints


class CudaKernels:
    """Implements `Kernels` and `DeviceDrafter` on a GPU, for passes of up to `max_tokens` and `vocabulary` logits."""

    prefill_tokens = 2048
    fast_int8 = True
    asynchronous = True
    cheap_top_k = False

    def __init__(
        self,
        device_info: DeviceInfo,
        max_tokens: int,
        vocabulary: int,
        max_sequences: int | None = None,
        max_launch_moves: int = MAX_LAUNCH_MOVES,
    ) -> None:
        self._max_sequences = max_sequences
        self.name = f"cuda (sm_{device_info.capability})"
        self.device = device_info.device
        self.device_info = device_info
        self.vocabulary = vocabulary
        self.max_scored_rows = gpu_scored_rows(max_sequences or max_tokens)
        self._sampler = Sampler(device_info, max_tokens, vocabulary)
        self._upload = UploadBuffer(device_info, max_tokens * SAMPLING_LENGTH.value + 1)
        self._download = DownloadBuffer(device_info, max_tokens * K_LIMIT * RECORD.value)
        self._records = self._download.buffer.view(-1, RECORD.value)
        self._moves = MoveQueue(device_info, max_launch_moves)

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return self.device_info.empty(size_bytes, dtype=torch.uint8)

    def pack(self, weight: quantised.Weight, *, int8: bool, gated: bool = False) -> Compact:
        return quantised.to_compact(weight, self.device, int8)

    def stack(self, matrices: list[Compact]) -> Compact:
        return quantised.stack_experts(matrices)

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> CudaProgram:
        # These launches change nothing. They compile their kernels, so that no request waits for that.
        for group in cache.groups:
            move_slots(self.device_info, GroupViews.of(group), self._upload(ints([0, 0])), 1)
        branch(self.device_info, self._upload.buffer, self._records, self._records, sequences=1, beam=0, level=1)
        return CudaProgram(
            self.device_info,
            forward,
            cache,
            max_tokens,
            before_pass=self.flush,
            max_sequences=self._max_sequences,
            max_scored_rows=self.max_scored_rows,
        )

    def sample(self, logits: torch.Tensor, sampling: Ints, vocabulary: int, width: int) -> Callable[[], Choices]:
        if len(sampling):
            self._sample(logits, sampling, vocabulary, width, records=self._records)
        wait = self._download(len(sampling) * RECORD.value)
        return lambda: _choices(wait(), width)

    def grow(
        self,
        logits: Callable[[ForwardBatch], torch.Tensor],
        roots: ForwardBatch,
        search: BeamSearch,
        vocabulary: int,
        width: int,
    ) -> Branches:
        assert isinstance(logits, CudaProgram)
        previous_records = self._records
        count = 0
        for level, forward_batch in enumerate(chain([roots], search.levels(roots))):
            metadata = logits.stage(forward_batch)
            records = self._records[count:]
            if level:
                branch(
                    self.device_info,
                    metadata,
                    previous_records,
                    records,
                    sequences=len(forward_batch.sizes),
                    beam=search.beam,
                    level=level,
                )
            self._sample(logits.run(), forward_batch.sampling, vocabulary, width, records=records)
            previous_records = records
            count += len(forward_batch.sampling)
        flat = self._download(count * RECORD.value)()
        return Branches(*np.divmod(flat[ORIGIN.value :: RECORD.value], MAX_TOP_K.value), _choices(flat, width))

    def move(self, cache: KvCache, pages: Sequence[int], moves: list[tuple[int, int]]) -> None:
        """Defers the moves until the next pass of any model, so that one launch serves the whole batch."""
        self._moves.add(cache, pages, moves)

    def flush(self) -> None:
        self._moves.flush()

    def read_page(self, cache: KvCache, page: int) -> torch.Tensor:
        self.flush()
        return GroupViews.of(cache).read(page)

    def write_page(self, cache: KvCache, page: int, values: torch.Tensor) -> None:
        self.flush()
        GroupViews.of(cache).write(page, values.to(self.device))

    def _sample(self, logits: torch.Tensor, sampling: Ints, vocabulary: int, width: int, records: torch.Tensor) -> None:
        """Launches the sampler, which writes to `records`. It does not wait for the GPU."""
        temperatures, top_ps, top_ks, _ = sampling.view(np.float64).T
        truncate = bool(temperatures.any() and ((top_ps < 1) | (top_ks.view(np.int64) > 0)).any())
        self._sampler(logits, self._upload(sampling.ravel()), vocabulary, width, truncate=truncate, records=records)


def _choices(flat_records: Ints, width: int) -> Choices:
    records = flat_records.reshape(-1, RECORD.value)
    probabilities = records.view(np.float64)[:, PROBABILITIES.value : PROBABILITIES.value + width]
    return Choices(records[:, :width].copy(), probabilities.copy())

"""`Kernels` on a GPU."""

import struct
from array import array
from collections.abc import Callable

import numpy as np
import torch

from specfleet_api.policy import K_LIMIT
from specfleet_engine.kernels import quantised
from specfleet_engine.kernels.cuda import sampling
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.matmul import Matrix
from specfleet_engine.kernels.cuda.moves import Moves
from specfleet_engine.kernels.cuda.pages import Pages, compact
from specfleet_engine.kernels.cuda.program import Program
from specfleet_engine.kernels.cuda.sampling import CHANCES, DRAW, PICK, RECORD, WIDEST, Sampler
from specfleet_engine.kernels.cuda.transfer import Download, Upload
from specfleet_engine.kernels.forward_batch import Branch, ForwardBatch, SamplingMetadata, TopK
from specfleet_engine.kernels.interface import Forward, KvCache

_DRAW = struct.Struct("<ddqQ")


class CudaKernels:
    """Takes passes of up to `max_tokens`, and draws from up to `vocabulary` tokens."""

    prefill_tokens = 2048
    fast_int8 = True

    def __init__(
        self, device_info: DeviceInfo, max_tokens: int, vocabulary: int, max_sequences: int | None = None
    ) -> None:
        self._max_sequences = max_sequences
        self.name, self.device, self.device_info = (
            f"cuda (sm_{device_info.capability})",
            device_info.device,
            device_info,
        )
        self._sampler = Sampler(device_info, max_tokens, vocabulary)
        self._upload = Upload(device_info, max_tokens * DRAW.value + 1)
        self._download = Download(device_info, max_tokens * K_LIMIT * RECORD.value)
        self._records = self._download.words.view(-1, RECORD.value)
        self._moves = Moves(device_info)

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return self.device_info.empty(size_bytes, dtype=torch.uint8)

    def pack(self, weight: quantised.Weight, *, int8: bool, gated: bool = False) -> Matrix:
        return quantised.compact(weight, self.device, int8)

    def stack(self, matrices: list[Matrix]) -> Matrix:
        return quantised.stack_experts(matrices)

    def compile(self, forward: Forward, cache: KvCache, max_tokens: int) -> Program:
        # Launches that change nothing, so that no request waits for these kernels to be compiled.
        compact(self.device_info, Pages.of(cache), self._upload(array("q", [0, 0])), 1)
        sampling.branch(self.device_info, self._upload.words, self._records, self._records, 1, 0, 1)
        return Program(self.device_info, forward, cache, max_tokens, self.flush, self._max_sequences)

    def sample(
        self, logits: torch.Tensor, sampling_metadata: list[SamplingMetadata], vocabulary: int, width: int
    ) -> list[TopK]:
        self._sample(logits, sampling_metadata, vocabulary, width, self._records)
        return [branch.choices for branch in self._read(len(sampling_metadata), width)]

    def grow(
        self, logits: Callable[[ForwardBatch], torch.Tensor], levels: list[ForwardBatch], vocabulary: int, width: int
    ) -> list[Branch]:
        assert isinstance(logits, Program)
        before, count = self._records, 0
        for level, forward_batch in enumerate(levels):
            words, records = logits.stage(forward_batch), self._records[count:]
            if level:
                sampling.branch(
                    self.device_info, words, before, records, len(forward_batch), len(forward_batch[0].tokens), level
                )
            sampling_metadata = [draw for seq_slice in forward_batch for draw in seq_slice.sampling_metadata]
            self._sample(logits.run(), sampling_metadata, vocabulary, width, records)
            before, count = records, count + len(sampling_metadata)
        return self._read(count, width)

    def move(self, cache: KvCache, pages: list[int], moves: list[tuple[int, int]]) -> None:
        """Waits for the next pass of any model, so that one launch serves the whole batch."""
        self._moves.add(cache, pages, moves)

    def flush(self) -> None:
        self._moves.flush()

    def read_page(self, cache: KvCache, page: int) -> torch.Tensor:
        self.flush()
        return Pages.of(cache).read(page)

    def write_page(self, cache: KvCache, page: int, values: torch.Tensor) -> None:
        self.flush()
        Pages.of(cache).write(page, values.to(self.device))

    def _sample(
        self,
        logits: torch.Tensor,
        sampling_metadata: list[SamplingMetadata],
        vocabulary: int,
        width: int,
        records: torch.Tensor,
    ) -> None:
        words = self._upload(array("q", b"".join([_DRAW.pack(*draw) for draw in sampling_metadata])))
        cut = any(draw.temperature and (draw.top_p < 1 or draw.top_k > 0) for draw in sampling_metadata)
        self._sampler(logits, words, vocabulary, width, cut, records)

    def _read(self, rows: int, width: int) -> list[Branch]:
        records = self._download(rows * RECORD.value).reshape(rows, -1)
        tokens = records[:, :width].tolist()
        probabilities = records.view(np.float64)[:, CHANCES.value : CHANCES.value + width].tolist()
        parents, ranks = np.divmod(records[:, PICK.value], WIDEST.value)
        return list(map(Branch, parents.tolist(), ranks.tolist(), map(TopK, tokens, probabilities)))

"""An engine with an 8B target and a 1B draft on a metered device, and the requests that it is given."""

from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.host import language
from benchmarks.host.devices import Ledger, StandIn, TimedGpu
from benchmarks.shapes import SHAPES, RandomWeights, save_shape
from specfleet_api.generation import Request, Sampling
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import Device, DraftQuantization, Dtype, EngineSettings
from specfleet_engine.core.build import load_engine
from specfleet_engine.core.engine import Engine
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.speculation.proposers.ngram import NgramProposer, store_key
from specfleet_engine.speculation.proposers.output_store import STORE_TOKENS

PLAIN = Policy(Mode.DISABLED, 0)
DEFAULT = Policy(Mode.ADAPTIVE, 16)
LOGIT_STD = 0.35
"""Two random models agree only through the noise that they share. With such logits, that is about 7 times in 10."""
_PASS_TOKENS = 2048
_SCALED = {"vocab_size": language.VOCABULARY, "hidden_size": 512, "head_dim": 16}
_SCALED_TARGET = _SCALED | {"num_hidden_layers": 4, "intermediate_size": 17952}
_SCALED_DRAFT = _SCALED | {"num_hidden_layers": 1, "intermediate_size": 3168}
"""They have the real models' heads, and their ratios of KV to weights, from which the cost curves take their shape."""
_WARM_UP_REQUESTS = 8
_REQUEST_IDS = map(str, count())


@dataclass
class Rig:
    engine: Engine
    settings: EngineSettings
    ledger: Ledger
    sampling: Sampling
    prompt_tokens: int
    _rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(1))

    @classmethod
    def modelled(cls, folder: Path, *, prompt_tokens: int, reply_tokens: int, kv_size: str = "2Gi") -> "Rig":
        settings = EngineSettings(
            _save(folder / "target", "8B", _SCALED_TARGET),
            draft=_save(folder / "draft", "8B", _SCALED_DRAFT),
            device=Device.CPU,
            dtype=Dtype.BFLOAT16,
            draft_quantization=DraftQuantization.NONE,
            max_tokens=_PASS_TOKENS,
            kv_size=kv_size,  # never touched
        )
        torch.set_num_threads(1)
        device = StandIn.h100()
        engine = load_engine(
            settings, lambda _, dtype: RandomWeights(dtype, device.device), make_kernels=device.make_kernels
        )
        return cls(engine, settings, device.ledger, Sampling(0, max_tokens=reply_tokens), prompt_tokens)

    @classmethod
    def on_gpu(cls, folder: Path, *, prompt_tokens: int, reply_tokens: int) -> "Rig":
        """The real shapes, with random weights."""
        settings = EngineSettings(
            _save(folder / "target", "8B", {}),
            draft=_save(folder / "draft", "1B", {}),
            device=Device.CUDA,
            dtype=Dtype.BFLOAT16,
            max_tokens=_PASS_TOKENS,
        )
        gpu = TimedGpu(**vars(DeviceInfo.of(torch.device("cuda"))))
        engine = load_engine(
            settings, lambda _, dtype: RandomWeights(dtype, gpu.device, LOGIT_STD), make_kernels=gpu.make_kernels
        )
        return cls(engine, settings, gpu.ledger, Sampling(1, max_tokens=reply_tokens), prompt_tokens)

    def warm_up(self) -> None:
        """Gives the engine the history of one that has been serving: some replies, and a full store for lookup."""
        self.ledger.timing = True
        self.engine.set_policy(DEFAULT)
        for _ in range(2):
            self.serve(self.prompts(_WARM_UP_REQUESTS), self.sampling)
        lookup = self.engine.speculator.proposers[0]
        assert isinstance(lookup, NgramProposer)
        key = store_key(self.engine.prepare(Request("", (0,), self.sampling)))
        for text in self._rng.choice(language.WORDS, (64, STORE_TOKENS // 64)).tolist():
            lookup.store.add(key, "".join(map(chr, text)))

    def prompts(self, requests: int) -> list[tuple[int, ...]]:
        """New prompts, whose lengths differ by up to a tenth."""
        self.ledger.batches += 1
        lengths = self.prompt_tokens * self._rng.uniform(0.9, 1.1, requests)
        return [tuple(self._rng.choice(language.WORDS, round(length)).tolist()) for length in lengths]

    def cached_prompts(self, requests: int) -> list[tuple[int, ...]]:
        """New prompts that the target has read and the draft has not, so that a batch of them starts at once."""
        prompts = self.prompts(requests)
        self.engine.set_policy(PLAIN)
        self.serve(prompts, Sampling(0, max_tokens=1))
        return prompts

    def submit(self, prompts: list[tuple[int, ...]], sampling: Sampling) -> None:
        for prompt in prompts:
            self.engine.add(self.engine.prepare(Request(next(_REQUEST_IDS), prompt, sampling)))

    def serve(self, prompts: list[tuple[int, ...]], sampling: Sampling) -> None:
        self.submit(prompts, sampling)
        while self.engine.busy:
            self.engine.step()


def _save(folder: Path, shape: str, changes: dict[str, int]) -> str:
    save_shape(folder, shape, **changes)
    save_file({}, folder / "model.safetensors")  # The engine looks for one, though `RandomWeights` reads none.
    language.save_tokenizer(folder, (SHAPES[shape] | changes)["vocab_size"])
    return str(folder)

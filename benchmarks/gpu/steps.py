"""Times forward passes and whole engine steps on the wall clock, with Python's overhead and the read of the tokens."""

import random
import statistics
import time
from functools import partial
from itertools import count
from pathlib import Path

import torch

from benchmarks.gpu.attention import Case
from benchmarks.gpu.timing import Bench, heading, show, wall_s
from benchmarks.shapes import RandomWeights
from specfleet_api.generation import Request, Sampling
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import Backend, Device, Dtype, EngineSettings
from specfleet_engine.core.build import load_engine
from specfleet_engine.core.engine import Engine
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.forward_batch import GREEDY
from specfleet_engine.kernels.interface import BLOCK_TOKENS
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.llama import Llama

PLAIN = Policy(Mode.DISABLED, 0)
FIXED = Policy(Mode.FIXED, 4)
ADAPTIVE = Policy(Mode.ADAPTIVE, 16, lookup=False)
_LOGIT_STD = 0.3
"""The standard deviation of the random models' logits."""
_DRAFT_TEMPERATURES = {"good": 1.0, "useless": 0.05}
"""Two random models agree only through the noise that they share. So the temperature sets the draft's acceptance."""
_REQUEST_IDS = map(str, count())


def passes(bench: Bench, configs: dict[str, ModelConfig], cases: list[Case]) -> None:
    """Prints the time of a forward pass for each case. The first case is the one that the others are compared with."""
    heading("Passes with sampling: milliseconds", "Model", str(cases[0]), "Of bandwidth", *map(str, cases[1:]))
    for name, config in configs.items():
        for int8 in (False, True):
            plain, *others = _time_passes(bench, config, int8, cases)
            size_bytes = config.matrix_weights * (1 if int8 else 2) + cases[0].keys * config.token_bytes(bench.dtype)
            ratios = [f"{1e3 * seconds:.2f} ({seconds / plain:.2f}x)" for seconds in others]
            show(
                f"{name}, {'int8' if int8 else '16 bits'}",
                f"{1e3 * plain:.2f}",
                bench.bandwidth_share(size_bytes, plain),
                *ratios,
            )


def _time_passes(bench: Bench, config: ModelConfig, int8: bool, cases: list[Case]) -> list[float]:
    pages_per_sequence = -(-max(case.keys for case in cases) // BLOCK_TOKENS)
    rows = max(case.sequences * case.rows for case in cases)
    kernels = CudaKernels(bench.device_info, rows, config.vocabulary)
    pages = pages_per_sequence * max(case.sequences for case in cases)
    memory = bench.device_info.empty(
        pages, BLOCK_TOKENS * config.token_bytes(bench.dtype) // 2, dtype=bench.dtype
    ).normal_()
    cache = config.cache(memory.view(torch.uint8), bench.dtype, BLOCK_TOKENS, pages_per_sequence * BLOCK_TOKENS)
    model = Llama(config, RandomWeights(bench.dtype, bench.device_info.device), kernels, int8)
    runner = ModelRunner(model, kernels, cache, rows, config.vocabulary)
    runs = []
    for case in cases:
        sampling_metadata = [GREEDY] * (1 if case.rows == case.keys else case.rows)
        slices = [
            case.slice(list(range(index * pages_per_sequence, (index + 1) * pages_per_sequence)))
            for index in range(case.sequences)
        ]
        tokens = partial(random.choices, range(config.vocabulary), k=case.rows)
        runs.append(
            partial(
                runner.run,
                [seq_slice._replace(tokens=tokens(), sampling_metadata=sampling_metadata) for seq_slice in slices],
            )
        )
    return [wall_s(run, 1 if bench.dry else 15) for run in runs]


def load(bench: Bench, target: Path, draft: Path) -> Engine:
    small = {"max_tokens": 16, "kv_size": "1Mi"} if bench.dry else {}
    dtype = Dtype(str(bench.dtype).removeprefix("torch."))
    device = bench.device_info.device
    settings = EngineSettings(
        str(target), draft=str(draft), dtype=dtype, device=Device(device.type), backend=Backend.CUDA, **small
    )  # type: ignore[arg-type]
    return load_engine(settings, lambda _, dtype: RandomWeights(dtype, device, _LOGIT_STD))


def submit(engine: Engine, prompt_tokens: int, sampling: Sampling) -> str:
    request = Request(
        next(_REQUEST_IDS), tuple(random.choices(range(engine.tokenizer.size), k=prompt_tokens)), sampling
    )
    engine.add(engine.prepare(request))
    return request.id


def plain_steps(bench: Bench, engine: Engine, config: ModelConfig, contexts: list[int]) -> None:
    heading("Plain engine steps, one request", "Context", "Sampling", "Milliseconds", "Of bandwidth")
    engine.set_policy(PLAIN)
    for context, name in [*((context, "greedy") for context in contexts), (contexts[0], "top_p 0.9")]:
        request = submit(engine, context, Sampling(0) if name == "greedy" else Sampling(1, 0.9))
        while not engine.step():
            pass
        seconds = wall_s(engine.step, 1 if bench.dry else 50)
        engine.abort(request)
        size_bytes = 2 * config.matrix_weights + context * config.token_bytes(bench.dtype)
        show(f"{context:,}", name, f"{1e3 * seconds:.2f}", bench.bandwidth_share(size_bytes, seconds))


def speculation(bench: Bench, engine: Engine, loads: list[int], tokens: int) -> None:
    """Prints speculation's speedup at each number of requests. `tokens` is the length of each prompt and reply."""
    columns = ("Draft", "Acceptance", "Requests", "Plain, tokens/s", "Fixed K = 4", "Adaptive", "Range")
    heading("Speculation with synthetic acceptance, against plain decoding", *columns)
    for draft, temperature in _DRAFT_TEMPERATURES.items():
        sampling = Sampling(temperature, max_tokens=tokens)
        for _ in range(0 if bench.dry else 2):  # calibration starts from real models' confidence
            _serve(engine, ADAPTIVE, 4, sampling)
        for requests in loads:
            hits = engine.stats.hits
            trials = engine.stats.trials
            rounds = [
                [_serve(engine, policy, requests, sampling) for policy in (PLAIN, FIXED, ADAPTIVE)]
                for _ in range(1 if bench.dry else 3)
            ]
            fixed, adaptive = ([times[0] / times[index] for times in rounds] for index in (1, 2))
            show(
                *(draft, f"{(engine.stats.hits - hits) / (engine.stats.trials - trials):.2f}", requests),
                f"{requests * tokens / statistics.median(times[0] for times in rounds):,.0f}",
                *(f"{statistics.median(ratios):.2f}x" for ratios in (fixed, adaptive)),
                f"{min(adaptive):.2f} to {max(adaptive):.2f}",
            )


def _serve(engine: Engine, policy: Policy, requests: int, sampling: Sampling) -> float:
    """Returns the seconds that a batch of requests takes from start to end."""
    engine.set_policy(policy)
    for _ in range(requests):
        submit(engine, sampling.max_tokens or 1, sampling)
    started = time.perf_counter()
    while engine.busy:
        engine.step()
    return time.perf_counter() - started

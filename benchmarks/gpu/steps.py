"""Times forward passes and whole engine steps on the wall clock, with Python's overhead and the read of the tokens."""

import random
from collections.abc import Iterable
from functools import partial
from itertools import chain, count, cycle
from os.path import commonprefix

import torch

from benchmarks.gpu.attention import Case
from benchmarks.gpu.timing import Bench, heading, show, wall_s
from benchmarks.host.rig import PLAIN, Rig
from benchmarks.shapes import RandomWeights
from specfleet_api.generation import Request, Sampling
from specfleet_api.policy import Mode, Policy
from specfleet_engine.core.engine import Engine
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.forward_batch import GREEDY, ForwardBatch
from specfleet_engine.kernels.interface import BLOCK_TOKENS
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.kv_sizes import kv_cache, kv_token_bytes
from specfleet_engine.models.llama import Llama

FIXED = Policy(Mode.FIXED, 4)
_LORA_SLOTS = 4
_LORA_RANK = 16
_REQUEST_IDS = map("step-{}".format, count())


def passes(bench: Bench, configs: dict[str, ModelConfig], cases: list[Case]) -> None:
    """Prints the time of a forward pass for each case. The first case is the one that the others are compared with."""
    heading("Passes with sampling: milliseconds", "Model", str(cases[0]), "Of bandwidth", *map(str, cases[1:]))
    for name, config in configs.items():
        for int8 in (False, True):
            plain, *others = _time_passes(bench, config, int8, cases)
            kv_bytes = cases[0].keys * kv_token_bytes(config, bench.dtype)
            size_bytes = config.matrix_weights * (1 if int8 else 2) + kv_bytes
            ratios = [f"{1e3 * seconds:.2f} ({seconds / plain:.2f}x)" for seconds in others]
            show(
                f"{name}, {'int8' if int8 else '16 bits'}",
                f"{1e3 * plain:.2f}",
                bench.bandwidth_share(size_bytes, plain),
                *ratios,
            )


def adapters(bench: Bench, config: ModelConfig, cases: list[Case]) -> None:
    """Prints what LoRA adds to a pass. The sequences of a batch take the adapters in turn."""
    heading(f"Passes with {_LORA_SLOTS} LoRA slots of rank {_LORA_RANK}: milliseconds", "Slots", *map(str, cases))
    plain = _time_passes(bench, config, False, cases)
    show("None", *(f"{1e3 * seconds:.2f}" for seconds in plain))
    runner = _runner(bench, config, False, cases, lora_slots=_LORA_SLOTS)
    for name, slots in (("Unused", [0]), ("In use", range(1, _LORA_SLOTS + 1))):
        times = [_time_pass(bench, runner, config, case, slots) for case in cases]
        show(name, *(f"{1e3 * ours:.2f} ({ours / base:.2f}x)" for ours, base in zip(times, plain, strict=True)))


def _time_passes(bench: Bench, config: ModelConfig, int8: bool, cases: list[Case]) -> list[float]:
    runner = _runner(bench, config, int8, cases)
    return [_time_pass(bench, runner, config, case) for case in cases]


def _runner(bench: Bench, config: ModelConfig, int8: bool, cases: list[Case], lora_slots: int = 0) -> ModelRunner:
    """A model with room for any of the cases. Each of its LoRA slots holds a random adapter of every matrix."""
    pages_per_sequence = -(-max(case.keys for case in cases) // BLOCK_TOKENS)
    rows = max(case.sequences * case.rows for case in cases)
    kernels = CudaKernels(bench.device_info, rows, config.vocabulary)
    pages = pages_per_sequence * max(case.sequences for case in cases)
    memory = bench.device_info.empty(
        pages, BLOCK_TOKENS * kv_token_bytes(config, bench.dtype) // 2, dtype=bench.dtype
    ).normal_()
    cache = kv_cache(config, memory.view(torch.uint8), bench.dtype, BLOCK_TOKENS, pages_per_sequence * BLOCK_TOKENS)
    model = Llama(config, RandomWeights(bench.dtype, bench.device_info.device), kernels, int8)
    if lora_slots:
        model.enable_lora(lora_slots, _LORA_RANK)
        for lora in filter(None, chain.from_iterable(layer.lora for layer in model.layers)):
            lora.a.normal_(std=0.01)
            lora.b.normal_(std=0.01)
            lora.ranks.fill_(_LORA_RANK)
    return ModelRunner(model, kernels, cache, rows, config.vocabulary)


def _time_pass(
    bench: Bench, runner: ModelRunner, config: ModelConfig, case: Case, slots: Iterable[int] = (0,)
) -> float:
    pages = runner.max_len // BLOCK_TOKENS
    sampling_metadata = [GREEDY] * (1 if case.rows == case.keys else case.rows)
    slices = [
        case.slice(list(range(index * pages, (index + 1) * pages)))._replace(
            tokens=random.choices(range(config.vocabulary), k=case.rows),
            sampling_metadata=sampling_metadata,
            adapter=slot,
        )
        for index, slot in zip(range(case.sequences), cycle(slots))
    ]
    return wall_s(partial(runner.run, ForwardBatch.of(slices)), 1 if bench.dry else 15)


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
        size_bytes = 2 * config.matrix_weights + context * kv_token_bytes(config, bench.dtype)
        show(f"{context:,}", name, f"{1e3 * seconds:.2f}", bench.bandwidth_share(size_bytes, seconds))


def divergence(rig: Rig, requests: int, tokens: int) -> None:
    """Prints how often rounding changes a greedy reply. Random weights have more near ties than trained ones."""
    prompts = rig.prompts(requests)

    def replies(policy: Policy, batch_size: int) -> list[list[int]]:
        rig.engine.set_policy(policy)
        salt = next(_REQUEST_IDS)  # so that no run takes another's KV
        sequences = [
            rig.engine.prepare(Request(next(_REQUEST_IDS), prompt, Sampling(0, max_tokens=tokens), cache_salt=salt))
            for prompt in prompts
        ]
        for first in range(0, requests, batch_size):
            for sequence in sequences[first : first + batch_size]:
                rig.engine.add(sequence)
            while rig.engine.busy:
                rig.engine.step()
        return [sequence.tokens[sequence.prompt_tokens :] for sequence in sequences]

    heading(f"Greedy replies of {tokens} tokens that part from a lone, plain run's", "Run", "Replies", "Of the tokens")
    alone = replies(PLAIN, 1)
    for name, policy, batch_size in (
        ("Alone again", PLAIN, 1),
        ("Batched", PLAIN, requests),
        ("Alone, K = 4", FIXED, 1),
    ):
        shared = [len(commonprefix(pair)) for pair in zip(alone, replies(policy, batch_size), strict=True)]  # noqa: RUF071
        parted = sum(length < tokens for length in shared)
        show(name, f"{parted} of {requests}", f"{parted / (sum(shared) + parted):.1%}")

"""The simulator's replica against the real engine: the same requests, with each mode and batch."""

import time
import uuid
from argparse import Namespace
from itertools import cycle, islice
from statistics import fmean

import numpy as np

from specfleet_api.generation import Chat, Message, Request, Sampling
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import EngineSettings
from specfleet_cli.simulate.replica import Curve, SimulatedReplica
from specfleet_engine.core.build import load_engine
from specfleet_engine.core.engine import Engine
from specfleet_engine.executor.cost_model import PassSize
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kernels.forward_batch import dummy_batch

_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_POLICIES = {"plain": Policy(Mode.DISABLED, 0), "fixed 4": Policy(Mode.FIXED, 4), "adaptive": Policy(k=16)}


def _curve(runner: ModelRunner) -> Curve:
    """From the engine's timing at start, before any of the requests that the model is to predict."""
    seconds = tuple(runner.costs.seconds(PassSize(size, 0, 0)) for size in _SIZES)
    key_s = runner.costs.seconds(PassSize(1, 1, 1)) - seconds[0]
    started = time.perf_counter()
    runner.logits(dummy_batch(_SIZES[-1]))
    return Curve(_SIZES, seconds, key_s, (time.perf_counter() - started) / _SIZES[-1])


def _serve(engine: Engine, prompts: list[str], clients: int, requests: int, tokens: int) -> tuple[float, float]:
    """Keeps `clients` requests in the engine. Gives the tokens a second, and the mean length of a prompt."""
    sampling = Sampling(temperature=0, max_tokens=tokens, ignore_eos=True)
    lengths = []
    waiting = list(enumerate(islice(cycle(prompts), requests)))
    started = time.perf_counter()
    while waiting or engine.busy:
        while waiting and engine.stats.running + engine.stats.waiting < clients:
            index, prompt = waiting.pop()
            request = Request(str(index), Chat((Message("user", prompt),)), sampling, cache_salt=uuid.uuid4().hex)
            engine.add(sequence := engine.prepare(request))
            lengths.append(sequence.prompt_tokens)
        engine.step()
    return requests * tokens / (time.perf_counter() - started), fmean(lengths)


async def model(settings: EngineSettings, args: Namespace) -> None:
    """The simulator's throughput against the real engine's. Only the acceptance is taken from the runs."""
    engine = load_engine(settings)
    rows = []
    errors = []
    curves = _curve(engine.runner), _curve(engine.speculator.draft.runner)
    for clients in args.clients:
        for name, policy in _POLICIES.items():
            engine.set_policy(policy)
            rows.append((name, clients, *_serve(engine, args.prompts, clients, max(clients, args.rounds), args.tokens)))
    acceptance = engine.stats.hits / engine.stats.trials
    print(f"acceptance {acceptance:.2f}\n{'mode':9} at once  real tokens/s  modelled  error")
    for name, clients, real, prompt_tokens in rows:
        replica = SimulatedReplica(*curves, np.inf, 0, clients, prompt_tokens, args.tokens)
        policy = _POLICIES[name]
        k = np.asarray(replica.adaptive_depth(clients, policy.k, acceptance) if name == "adaptive" else policy.k)
        modelled = clients * args.tokens / replica.request_s(replica.token_s(np.asarray(clients), k, acceptance), k)
        errors.append(modelled / real - 1)
        print(f"{name:9} {clients:7} {real:14.1f} {modelled:9.1f} {errors[-1]:+6.0%}")
    print(f"error: {fmean(map(abs, errors)):.0%} on average, and {max(map(abs, errors)):.0%} at most")

"""Runs requests through an engine, and through transformers as the oracle."""

import functools
import time
from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from specfleet_api.generation import Request, Sampling
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import EngineSettings
from specfleet_engine.core.build import load_engine
from specfleet_engine.executor.cost_model import PassSize
from tests.support.trees import split_trees

torch.set_num_threads(1)  # on tiny tensors or a busy machine, threads only wait for each other

PLAIN = Policy(Mode.DISABLED, 0)
LOOP = "The cat sat on the mat. " * 8


class Reply(NamedTuple):
    tokens: tuple
    text: str
    prompt_tokens: int
    completion_tokens: int
    finish_reason: str


def adaptive(k=16, **switches):
    return Policy(Mode.ADAPTIVE, k, **switches)


def fixed(k):
    return Policy(Mode.FIXED, k)


def build(model, draft=None, clock=time.perf_counter, host_timer=lambda: 0, **settings):
    usual = {"dtype": "float32", "device": "cpu", "threads": 1}
    return load_engine(EngineSettings(model, draft=draft, **usual | settings), clock=clock, host_timer=host_timer)


def watch_trees(engine):
    """A list that gains every tree that the engine verifies."""
    seen = []
    verify = engine.verifier.verify
    engine.verifier.verify = lambda batch, trees: seen.extend(split_trees(trees)) or verify(batch, trees)
    return seen


def watch_batches(engine):
    """A list that gains, for every step, the tokens that each request id computes."""
    seen = []
    verify = engine.verifier.verify

    def watched(batch, trees):
        seen.append({sequence.id: count for sequence, count in batch.scheduled_tokens.items()})
        return verify(batch, trees)

    engine.verifier.verify = watched
    return seen


def watch_draft(engine):
    """A list that gains the number of tokens in each of the draft model's passes. The probe is held off."""
    passes = []
    runner = engine.speculator.draft.runner
    logits = runner.logits
    runner.logits = lambda plan: passes.append(PassSize.of(plan).tokens) or logits(plan)
    engine.speculator.draft.probe_timer.clock = lambda: -1
    return passes


def forked(tree):
    return any(len(children) > 1 for children in tree.children)


def ask(prompt, temperature=0, max_tokens=40, ignore_eos=True, generated=(), salt="", user="", **sampling):
    return Request(
        "",
        prompt,
        Sampling(temperature, max_tokens=max_tokens, ignore_eos=ignore_eos, **sampling),
        generated,
        cache_salt=salt,
        end_user=user,
    )


def choices(request, count, caller="heavy"):
    """The requests that one body with `n` gives."""
    return [replace(request, caller=caller, sampling=replace(request.sampling, choice=n)) for n in range(count)]


def submit(engine, request, name):
    sequence = engine.prepare(Request(**vars(request) | {"id": name}))
    engine.add(sequence)
    return sequence


def stream(engine, requests, policy=None, between_steps=None):
    """Each request's chunks."""
    if policy:
        engine.set_policy(policy)
    chunks = {submit(engine, request, str(index)).id: [] for index, request in enumerate(requests)}
    while engine.busy:
        for chunk in engine.step():
            chunks[chunk.request_id].append(chunk)
        if between_steps:
            between_steps()
    return list(chunks.values())


def join(chunks):
    tokens = tuple(token for chunk in chunks for token in chunk.token_ids)
    last = chunks[-1]
    return Reply(
        tokens, "".join(c.text for c in chunks), last.prompt_tokens, last.completion_tokens, last.finish_reason
    )


def run(engine, requests, policy=None, between_steps=None):
    return [join(chunks) for chunks in stream(engine, requests, policy, between_steps)]


def solo(engine, requests, policy=PLAIN):
    return [run(engine, [request], policy)[0] for request in requests]


@functools.lru_cache(maxsize=2)
def oracle(model):
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if loaded.config.model_type == "gpt_oss":  # transformers 5.0 clamps at 7, whatever the config says
        for layer in loaded.model.layers:
            layer.mlp.experts.limit = getattr(loaded.config, "swiglu_limit", 7.0)
    return loaded


@torch.no_grad()
def oracle_logits(model, tokens):
    return oracle(model)(torch.tensor([tokens])).logits[0]


def oracle_greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    mask = torch.ones_like(ids)  # transformers would otherwise hide the prompt's end tokens as padding
    output = oracle(model).generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=count, eos_token_id=None)
    return tuple(output[0, len(prompt) :].tolist())


MIXED = [
    ask("Once upon a time"),
    ask(LOOP, max_tokens=70),
    ask("a", temperature=1, seed=1),
    ask(LOOP, temperature=0.7, top_p=0.9, seed=-2),
    ask("Wie geht's?", temperature=1.5, top_k=10, seed=3),
]

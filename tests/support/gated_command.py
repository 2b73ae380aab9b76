"""The real `specfleet` command, with gates that are files: `python -m tests.support.gated_command DIR ARGS`.

A tiny model finishes a reply before a test can act on it, so tests hold, slow or break its steps.
"""

import sys
import time
from pathlib import Path

from specfleet_cli.main import app
from specfleet_engine.server import main
from specfleet_engine.server.step_thread import StepThread

POISON = 13
"""Behind the gate `poison`, a request with this top_k raises."""
SLOW_TOKEN_S = 0.02
"""Behind the gate `slow`, a token takes at least this long, however many of them a step accepts."""
LINGER_TOKENS = 2
"""Behind the gate `linger`, steps run only while some request has fewer tokens than this."""
gates = Path(sys.argv.pop(1))
real_load = main._load
real_abort = StepThread.abort


def wait_at(gate):
    while (gates / gate).exists():
        (gates / f"{gate}.reached").touch()
        time.sleep(0.01)
    (gates / f"{gate}.reached").unlink(missing_ok=True)


def abort(step_thread, request_id):
    real_abort(step_thread, request_id)
    (gates / "aborted").touch()


def load(*args):
    wait_at("load")
    engine = real_load(*args)
    from specfleet_engine.kernels.forward_batch import unpack_sampling
    from tests.support.costs import assume_costs  # late, like the engine itself, so that the ports open first

    assume_costs(engine)
    real_step = engine.step
    real_encode = engine.tokenizer.encode
    last_tokens = 1

    def step():
        nonlocal last_tokens
        wait_at("step")
        if (gates / "slow").exists():
            time.sleep(SLOW_TOKEN_S * last_tokens)
        if (gates / "fail").exists():
            raise RuntimeError("the step broke")
        held = (*engine.scheduler.running, *engine.scheduler.waiting, *engine.adapter_slots.waiting)
        if (gates / "linger").exists() and all(each.output_tokens >= LINGER_TOKENS for each in held):
            time.sleep(0.01)
            return []
        chunks = real_step()
        last_tokens = max([1, *(len(chunk.token_ids) for chunk in chunks)])
        return chunks

    def encode(prompt):
        wait_at("encode")
        return real_encode(prompt)

    def sample(logits, sampling, *sizes):
        if any(each.top_k == POISON for each in unpack_sampling(sampling)) and (gates / "poison").exists():
            prompts = [engine.tokenizer.decode(each.tokens) for each in engine.scheduler.running]
            raise RuntimeError("the draw broke") from KeyError(prompts)
        return real_sample(logits, sampling, *sizes)

    kernels = engine.runner._kernels
    engine.step = step
    engine.tokenizer.encode = encode
    real_sample = kernels.sample
    kernels.sample = sample
    return engine


main._load = load
StepThread.abort = abort
app()

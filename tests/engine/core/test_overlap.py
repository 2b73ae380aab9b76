"""With an asynchronous back end, text and metrics are made during the next pass. Here the CPU's is treated as one."""

import pytest

from specfleet_engine.core.fault_isolation import FaultIsolator
from specfleet_engine.kernels.cpu.backend import CpuKernels
from specfleet_engine.server.step_thread import StepThread
from tests.support.costs import assume_costs
from tests.support.engine import MIXED, PLAIN, adaptive, ask, build, join, run, solo, submit

REQUESTS = [*MIXED, ask("a", 1, seed=5, stop=("e", "zz"), min_tokens=3), ask("Once", logprobs=2, max_tokens=9)]


@pytest.fixture
def engine(tiny, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(CpuKernels, "asynchronous", True)
        return assume_costs(build(tiny.target, tiny.draft))


@pytest.fixture(scope="module")
def expected(tiny):
    return solo(build(tiny.target), REQUESTS)


@pytest.mark.parametrize("policy", [PLAIN, adaptive()], ids=str)
def test_replies_and_counts_are_whole_once_the_engine_is_idle(engine, expected, policy):
    assert run(engine, REQUESTS, policy) == expected
    assert engine.stats.generation_tokens == sum(len(reply.tokens) for reply in expected)


def test_a_chunk_comes_with_the_next_step_but_the_first_and_the_last_at_once(engine):
    engine.set_policy(PLAIN)
    submit(engine, ask("a", max_tokens=4), "a")
    assert [[chunk.completion_tokens for chunk in engine.step()] for _ in range(4)] == [[1], [], [2], [3, 4]]


def test_the_noise_is_keyed_after_the_targets_pass_is_launched(engine):
    events = []
    logits = engine.runner.logits
    engine.runner.logits = lambda batch: events.append("launch") or logits(batch)
    engine.set_policy(PLAIN)
    sequence = submit(engine, ask("a", 1, seed=0), "a")
    noise_keys = sequence.noise_keys
    sequence.noise_keys = lambda count: events.append("keys") or noise_keys(count)
    engine.step()
    assert events == ["launch", "keys"]


def test_an_aborted_request_leaves_no_chunk_for_a_later_one_with_its_id(engine, expected):
    submit(engine, ask("b"), "0")
    engine.step()
    engine.step()
    engine.abort("0")
    assert run(engine, REQUESTS[:1]) == expected[:1]


def test_a_request_whose_text_raises_fails_alone(engine, expected):
    failures = {}
    isolator = FaultIsolator(engine, failures.__setitem__)
    submit(engine, REQUESTS[0], "good")
    bad = submit(engine, REQUESTS[1], "bad")
    chunks = [chunk for chunk in isolator.step() if chunk.request_id == "good"]
    bad.detokenizer.push = lambda *_: 1 / 0
    while engine.busy:
        chunks += isolator.step()
    assert list(failures) == ["bad"] and join(chunks) == expected[0]


def test_the_server_gets_a_steps_chunks_after_the_next_pass_is_launched_and_all_of_them(engine, expected):
    events = []
    chunks = []
    logits = engine.runner.logits
    engine.runner.logits = lambda batch: events.append("launch") or logits(batch)
    engine.set_policy(PLAIN)

    def on_step(report):
        events.append(len(report.chunks))
        chunks.extend(report.chunks)
        if chunks[-1].finish_reason:
            thread.stop()

    thread = StepThread(lambda: engine, 1, on_loaded=lambda _: None, on_step=on_step, on_exit=events.append)
    thread.add(engine.prepare(REQUESTS[0]))
    thread.thread.start()
    thread.thread.join()
    assert events[:5] == ["launch", 1, "launch", "launch", 1] and events[-1] is None
    assert join(chunks) == expected[0]

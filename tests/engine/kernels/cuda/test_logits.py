"""Batched logits edits and log probabilities, against an oracle that takes one row at a time."""

import math
import random
import weakref
from collections import Counter
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from specfleet_api.generation import Sampling
from specfleet_engine.sampling import batching
from specfleet_engine.sampling.logits_processor import LogitsEdit, LogitsProcessor, edit_logits
from specfleet_engine.sampling.logprobs import HeldLogits, LogprobRows, Logprobs
from specfleet_engine.sampling.time_budget import TimeBudget
from tests.engine.kernels.cuda.support import DEVICE, ON_GPU, normal, random_tree

VOCABULARY = 203
EOS = [2, 7]
TOKENIZER = SimpleNamespace(size=VOCABULARY, token_bytes=b"<%d>".__mod__)
EVERYTHING = {
    "repetition_penalty": 1.3,
    "frequency_penalty": -0.7,
    "presence_penalty": 0.3,
    "logit_bias": ((2, 4.1), (11, -100), (202, 0.1)),
    "min_tokens": 6,
    "min_p": 0.002,
}


class RandomGrammar:
    """Allows a random half of the tokens after a path, and has no mask for some paths."""

    def __init__(self, seed, vocabulary=VOCABULARY):
        self.seed = seed
        self.vocabulary = vocabulary

    def push(self, token):
        return None

    def allowed(self, path):
        if sum(path) % 5 == 4:
            return None
        return np.random.default_rng([self.seed, *path]).random(self.vocabulary) < 0.5


class Calls(TorchDispatchMode):
    """Counts torch's operations, and the most bytes that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.peak_bytes = 0
        self._live = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[str(operation)] += 1
        result = operation(*args, **kwargs or {})
        given = [each.untyped_storage() for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and not each.is_cpu and each.untyped_storage() not in given:
                self._live.add(each.untyped_storage())
        self.peak_bytes = max(self.peak_bytes, sum(storage.nbytes() for storage in self._live))
        return result


@contextmanager
def no_waiting():
    """On a GPU, makes any call that waits for the device raise."""
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(params=["whole", "pieces"])
def pieces(request, monkeypatch):
    if request.param == "pieces":
        monkeypatch.setattr(batching, "PIECE_CELLS", 70)
        monkeypatch.setattr(batching, "PIECE_LOGITS", 3 * VOCABULARY)


def make_request(seed, options, with_grammar):
    rng = random.Random(seed)
    tree = random_tree(rng.randrange(7), seed)
    alphabet = rng.sample(range(VOCABULARY), 4)
    request = SimpleNamespace(
        sampling=Sampling(rng.choice([0, 0.7, 1.5]), **options),
        prompt=rng.choices(range(VOCABULARY), k=rng.randrange(90)),
        output=rng.choices([*alphabet[:2], 11], k=rng.randrange(8)),
        grammar=RandomGrammar(seed) if with_grammar else None,
        paths=[tuple(alphabet[token % 4] for token in tree.path_tokens(node)) for node in range(len(tree.tokens))],
    )
    request.processor = LogitsProcessor(request.sampling, request.prompt, EOS, request.grammar)
    for token in request.output:
        request.processor.push(token)
    return request


def lay_out(requests):
    """The requests' edits with an unedited row before each, and the number of rows."""
    edits = []
    num_rows = 0
    for request in requests:
        edits.append(LogitsEdit(request.processor, num_rows + 1, request.paths))
        num_rows += 1 + len(request.paths)
    return edits, num_rows


def edit_row(row, request, path):
    sampling = request.sampling
    single = np.float32
    output = [*request.output, *path]
    for token, bias in sampling.logit_bias:
        row[token] += single(bias)
    if sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty:
        factor = single(sampling.repetition_penalty)
        for token in {*output, *(request.prompt if factor != 1 else ())}:
            times = output.count(token)
            logit = row[token] / factor if row[token] > 0 else row[token] * factor
            logit -= single(sampling.frequency_penalty) * times + single(sampling.presence_penalty) * (times > 0)
            row[token] = min(max(logit, -1e4), 1e4)
    if len(output) < sampling.min_tokens:
        row[EOS] = -3e4
    allowed = request.grammar.allowed(path) if request.grammar else None
    if allowed is not None:
        row[~allowed] = -6e4
    if sampling.min_p and sampling.temperature:
        row[row < row.max() + single(sampling.temperature * math.log(sampling.min_p))] = -6e4


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("seed", range(3))
def test_each_row_is_edited_as_it_would_be_alone(seed):
    rng = random.Random(seed)
    requests = []
    for _ in range(40):
        options = {name: value for name, value in EVERYTHING.items() if rng.random() < 0.5}
        if rng.random() < 0.3:
            options["repetition_penalty"] = rng.choice([0.01, 100])
        requests.append(make_request(rng.randrange(10**6), options, rng.random() < 0.3))
    edits, num_rows = lay_out(requests)
    buffer = normal(num_rows, VOCABULARY + 5, seed=seed) * 3
    expected = buffer.cpu().numpy().copy()
    for request, edit in zip(requests, edits, strict=True):
        for row, path in enumerate(edit.paths, edit.first_row):
            edit_row(expected[row, :VOCABULARY], request, path)
    rng.shuffle(edits)
    with no_waiting():
        edit_logits(buffer[:, :VOCABULARY], edits)
    np.testing.assert_array_equal(buffer.cpu().numpy(), expected)


def test_a_hook_gets_its_own_rows_after_the_other_edits():
    processor = LogitsProcessor(Sampling(logit_bias=((0, 3),)), [], EOS, None)
    processor.hook = lambda paths, rows: rows.mul_(len(paths))
    logits = torch.ones(4, VOCABULARY, device=DEVICE)
    edit_logits(logits, [LogitsEdit(processor, 1, [(), (5,)])])
    assert logits[:, 0].tolist() == [1, 8, 8, 1]


def test_the_calls_of_an_edit_do_not_grow_with_the_batch():
    counts = []
    for size in (8, 256):
        edits, num_rows = lay_out([make_request(seed, EVERYTHING, True) for seed in range(size)])
        logits = torch.empty(num_rows, VOCABULARY, device="meta")  # reading from it would raise
        with Calls() as calls:
            edit_logits(logits, edits)
        counts.append(calls.counts)
    assert counts[0] == counts[1]


def test_an_edit_of_long_contexts_takes_bounded_memory():
    vocabulary = 150_000
    processor = LogitsProcessor(Sampling(**EVERYTHING), list(range(100_000)), EOS, RandomGrammar(0, vocabulary))
    edits = [LogitsEdit(processor, row, [()]) for row in range(100)]
    edits.append(LogitsEdit(processor, 100, [(token,) for token in range(60)]))
    logits = torch.zeros(160, vocabulary + 64, device=DEVICE if ON_GPU else "meta")[:, :vocabulary]
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        edit_logits(logits, edits)
        peak_bytes = torch.cuda.max_memory_allocated() - before
    else:
        with Calls() as calls:
            edit_logits(logits, edits)
        peak_bytes = calls.peak_bytes
    assert 2**20 < peak_bytes < 128 * 2**20


def wanting(tops, num_rows=3):
    """Requests with these `top`s, each after a row that nobody scores."""
    step = num_rows + 1
    return [LogprobRows(Logprobs(TOKENIZER, top, None), 1 + step * index, num_rows) for index, top in enumerate(tops)]


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("tops", [[0, 0], [3, 0, 20, 1, 5], []], ids=str)
def test_each_token_is_scored_as_it_would_be_alone(tops, copy):
    requests = wanting(tops)
    paths = [([0, 2], [5, 202]), ([0, 1, 2], [9]), ([0, 1, 2], [1, 1, 0]), ([], []), ([0], [4])][: len(tops)]
    logits = normal(20, VOCABULARY + 5)[:, :VOCABULARY]
    unedited = logits.cpu().clone()
    with no_waiting():
        held = HeldLogits(logits, requests, copy=copy)
    if copy:
        logits.zero_()
    for request, (nodes, tokens), scored in zip(requests, paths, held.score(paths), strict=True):
        assert [each.token for each in scored] == tokens
        for node, each in zip(nodes, scored, strict=False):
            expected = unedited[request.first_row + node].log_softmax(0).tolist()
            best = sorted(range(VOCABULARY), key=expected.__getitem__, reverse=True)[: request.logprobs.top]
            assert [other.token for other in each.top] == best
            for one in (each, *each.top):
                assert one.data == b"<%d>" % one.token
                assert one.value == pytest.approx(expected[one.token], rel=0, abs=1e-5 if ON_GPU else 0)


def test_ties_do_not_depend_on_what_the_others_ask_for():
    logits = normal(64, VOCABULARY).round()
    alternatives = set()
    for others in ([], [0], [4], [20] * 15):
        requests = wanting([3, *others])
        scored = HeldLogits(logits, requests).score([([0, 1, 2], [0, 0, 0])] * len(requests))
        alternatives.add(tuple(other.token for each in scored[0] for other in each.top))
    assert len(alternatives) == 1


def test_the_calls_of_scoring_do_not_grow_with_the_batch():
    counts = []
    for size in (2, 256):
        logits = normal(4 * size, VOCABULARY)
        with Calls() as calls:
            HeldLogits(logits, wanting([5] * size)).score([([0, 1], [3, 4])] * size)
        counts.append(calls.counts)
    assert counts[0] == counts[1]


def test_each_caller_pays_for_its_share_of_the_scoring():
    timer = count(step=0.09).__next__
    clock = count(step=0.9).__next__
    heavy, light, idle = (TimeBudget(timer, clock) for _ in range(3))
    requests = wanting([20, 10, 0, 20])
    for request, budget in zip(requests, (heavy, heavy, light, idle), strict=True):
        request.logprobs.budget = budget
    HeldLogits(normal(16, VOCABULARY), requests).score([([0, 1], [3, 4]), ([0], [3]), ([0], [3]), ([], [])])
    assert [budget.elapsed_s for budget in (heavy, light, idle)] == pytest.approx([0.8, 0.1, 0])
    assert heavy.exhausted and not light.exhausted and not light.full and idle.full

"""Each rule against a dense implementation on transformers, and eviction beside the pool's other features."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from specfleet_api.settings import Eviction, StartupError
from specfleet_engine.kv.eviction_policies import Sketch
from specfleet_engine.scheduling.compaction import slot_positions
from tests.support.costs import assume_costs
from tests.support.engine import PLAIN, adaptive, ask, build, fixed, run, solo, submit, watch_trees
from tests.support.kv import PAGE_BYTES, watch_target

PROMPT = "".join(f"{number} " for number in range(40))  # 110 tokens


class Dense:
    """Runs the whole text each time, under a mask that hides from each token what had been evicted by then."""

    def __init__(self, folder, rule):
        self.model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        self.rule = rule
        self.sees = []
        self.held = []
        self.steps = []
        self.counts = {}

    @torch.no_grad()
    def read(self, tokens, steps):
        """`steps` are the stretches of new positions that are observed together."""
        for position in range(len(self.sees), len(tokens)):
            self.held.append(position)
            self.sees.append(list(self.held))
        mask = torch.full((len(tokens), len(tokens)), -torch.inf)
        for row, seen in enumerate(self.sees):
            mask[row, seen] = 0
        output = self.model(torch.tensor([tokens]), attention_mask=mask[None, None], output_attentions=True)
        self.paid = torch.cat(output.attentions).mean(dim=(0, 1)).double()
        for step in steps:
            seen = self.sees[step[-1]]
            mean = self.paid[step].mean(dim=0)
            for position in seen:
                self.counts[position] = self.counts.get(position, 0) + len(step) * (mean[position] > 1 / len(seen))
        return output.logits[0].argmax(dim=1).tolist()

    def evict(self, keep):
        held = self.held
        if self.rule == "SlidingWindow":
            worth = held
        elif self.rule == "H2O":
            worth = [*self.paid.sum(dim=0)[held][: -keep // 2].tolist(), *[np.inf] * (keep // 2)]
        elif self.rule == "SnapKV":
            votes = self.paid[-self.window :].sum(dim=0)[held[:-32]].tolist()
            worth = [max(votes[max(0, at - 3) : at + 4]) for at in range(len(votes))] + [np.inf] * 32
        else:
            counts = [float(self.counts[position]) for position in held]
            worth = [0.7 * at / (len(held) - 1) + 0.3 * count / max(counts) for at, count in enumerate(counts)]
            self.counts = {position: count / 2 for position, count in self.counts.items()}
        ranked = sorted(zip(worth[4:], held[4:], strict=True))
        self.held = sorted(held[:4] + [position for _, position in ranked[4 - keep :]])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("policy", [PLAIN, adaptive()], ids=["plain", "trees"])
@pytest.mark.parametrize("rule", list(Eviction))
def test_a_rule_keeps_what_its_dense_implementation_keeps(tiny, rule, policy, backend):
    engine = assume_costs(build(tiny.target, tiny.draft, eviction=rule, kv_budget=80, backend=backend))
    engine.set_policy(policy)
    dense = Dense(tiny.target, rule)
    sequence = submit(engine, ask(PROMPT, max_tokens=200), "a")
    evictions = 0
    while evictions < 4:
        first = len(dense.sees)
        known = len(sequence.tokens)
        engine.step()
        end = len(sequence.tokens) - 1
        best = dense.read(sequence.tokens[:end], [range(first, known), *([at] for at in range(known, end))])
        assert sequence.tokens[known:] == best[known - 1 :]
        if len(dense.held) > 80:
            # The prompt's window is observed as one, so it counts until 32 later tokens have taken its place.
            dense.window = 32 if end - len(PROMPT) >= 32 else 32 + end - len(PROMPT)
            dense.evict(64)
            evictions += 1
        assert sorted(slot_positions(sequence.kv, sequence.kv.computed)) == dense.held
    assert policy is PLAIN or engine.stats.draft_tokens > engine.stats.accepted_tokens > 0
    assert engine.stats.evicted_tokens == end - 64


@pytest.mark.parametrize("rule", list(Eviction))
def test_four_times_the_budget_takes_constant_memory_with_speculation(tiny, rule):
    engine = assume_costs(build(tiny.target, tiny.draft, eviction=rule, kv_budget=128))
    held = []
    trees = watch_trees(engine)
    pool = engine.pool
    run(engine, [ask(PROMPT, max_tokens=512)], adaptive(), lambda: held.append(pool.pages - pool.free))
    assert max(held) <= 2 * (128 // 16) + 2  # the draft's are as large
    assert sum(tree.num_drafts > 0 for tree in trees[-20:]) > 10
    assert engine.stats.hits / engine.stats.trials > 0.1  # chance is 1 in 258, and random weights attend everywhere


def test_a_draft_that_starts_late_reads_only_its_window(tiny):
    engine = build(tiny.target, tiny.target, draft_quantization="none", eviction="SlidingWindow", kv_budget=64)
    sequence = submit(engine, ask(PROMPT * 4), "a")
    engine.set_policy(fixed(2))
    while sequence.output_tokens < 5:
        engine.step()
    table = engine.speculator.draft.cache.tables[sequence]
    assert len(table.pages) <= 4 and len(sequence.tokens) - table.num_computed_tokens in (1, 2)


def test_a_ratio_drops_that_share_as_the_request_grows(tiny):
    engine = build(tiny.target, eviction="SnapKV", kv_ratio=0.5, mode="disabled")
    sequence = submit(engine, ask(PROMPT * 3, max_tokens=300), "a")
    while engine.step() and engine.busy:
        assert 0.5 * len(sequence.tokens) - 21 < sequence.kv.computed <= 0.5 * len(sequence.tokens) + 1
    assert sequence.output_tokens == 300


def test_a_compacted_request_leaves_the_shared_prefix_as_it_was(tiny):
    engine = build(tiny.target, eviction="SlidingWindow", kv_budget=64, mode="disabled")
    (first,) = run(engine, [ask(PROMPT, max_tokens=80)])
    cached = engine.pool.cached
    assert run(engine, [ask(PROMPT, max_tokens=80)] * 3) == [first] * 3
    assert (engine.stats.prefix_hits, cached, engine.pool.cached) == (3 * 96, 6, 6)


@pytest.mark.parametrize("rule", list(Eviction))
def test_compacted_requests_come_back_from_the_host_tier_as_they_left(tiny, rule):
    options = {"eviction": rule, "kv_budget": 96, "max_model_len": 192, "mode": "disabled", "prefix_caching": False}
    small = build(tiny.target, kv_size=str(14 * PAGE_BYTES), host_offload="1Mi", **options)
    requests = [ask(f"prompt {index}", temperature=1, seed=index, max_tokens=180) for index in range(5)]
    computed = watch_target(small)
    assert run(small, requests) == solo(build(tiny.target, **options), requests)
    assert small.stats.swapped_in and len(computed) == 5 * (8 + 179)


@pytest.mark.parametrize("rule", ["SlidingWindow", "H2O"])
def test_requests_that_share_a_long_prompt_keep_to_their_budget_in_a_tight_pool(tiny, rule):
    engine = build(tiny.target, eviction=rule, kv_budget=256, kv_size=str(40 * PAGE_BYTES), max_model_len=600)
    held = []
    run(
        engine,
        [ask(PROMPT * 4 + end) for end in "abcd"],
        PLAIN,
        lambda: held.extend(one.kv.computed for one in engine.scheduler.running if one.decoding),
    )
    assert 240 < max(held) <= 256


def test_the_sketch_never_counts_too_few_and_finds_a_heavy_hitter_among_many():
    sketch = Sketch()
    held = np.arange(20_000)
    for turn in range(50):
        weights = np.zeros(len(held))
        weights[[123, *range(1000 + 300 * turn, 1300 + 300 * turn)]] = 1 / 301
        sketch.observe(held, weights, 1)
    frequency = (sketch.score(held, 64) - 0.7 * np.linspace(0, 1, len(held))) / 0.3
    assert frequency.argmax() == 123
    assert frequency[1000:16_000].min() >= 0.99 / 52 and np.delete(frequency, 123).max() < 0.2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eviction": "H2O"}, "needs either --kv-budget or --kv-ratio"),
        ({"eviction": "H2O", "kv_budget": 64, "kv_ratio": 0.5}, "needs either"),
        ({"kv_budget": 64}, "need --eviction"),
        ({"eviction": "H2O", "kv_budget": 8}, "at least 64"),
        ({"eviction": "H2O", "kv_ratio": float("nan")}, "from 0.01 to 0.99"),
    ],
)
def test_eviction_that_cannot_work_is_refused(tiny, settings, message):
    with pytest.raises(StartupError, match=message):
        build(tiny.target, **settings)

"""Checks of the KV cache that each back end must pass. They use nothing but the kernel interface."""

import random

import pytest
import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.forward_batch import SamplingMetadata, SequenceSlice
from specfleet_engine.kernels.interface import KvCache
from specfleet_engine.kernels.kv_formats import HeadFormat

LAYERS, POSITIONS = 3, 256
FULL = frozenset({1})
MASKS = [0b1, 0b10, 0b101, 0b1101, 0b10010]
"""Five tree nodes, with two forks."""


class Bench:
    """A model of attention alone, whose queries, keys and values are rows of a table. Its pages start out as NaN."""

    def __init__(
        self, kernels, kind, dtype=torch.float32, shape=(4, 2, 32), full=FULL, pages=12, return_attention_scores=True
    ):
        page_tokens = 32
        self.kernels, (heads, kv_heads, dim), device = kernels, shape, kernels.device
        self.formats = [HeadFormat(KvDtype.AUTO if n in full else kind, torch.float32, dim) for n in range(LAYERS)]
        page_bytes = 2 * kv_heads * page_tokens * sum(head._replace(dtype=dtype).size_bytes for head in self.formats)
        memory = kernels.allocate(pages * page_bytes).view(pages, -1).fill_(255)
        rope = torch.tensor([1.0, 0.0], device=device)[:, None].repeat(POSITIONS, 1, dim // 2)  # it turns nothing
        self.cache = KvCache(memory, rope, dtype, page_tokens, LAYERS, *shape, kind, full, return_attention_scores)
        tables = torch.randn(LAYERS, POSITIONS, heads + 2 * kv_heads, dim, generator=torch.Generator().manual_seed(0))
        tables[:, :, heads:, 3] *= 3
        tables[:, :, heads + kv_heads :] *= torch.logspace(-2, 1, POSITIONS).flip(0)[:, None, None]
        self.tables = tables.to(dtype)
        self._rows = self.tables.flatten(2).to(device)
        self._same = kernels.pack(torch.eye(heads * dim, dtype=dtype), int8=False)
        self.run = kernels.compile(self._forward, self.cache, 128)
        self.free = random.Random(0).sample(range(pages), pages)

    def _forward(self, ops):
        """Gives the last layer's attention."""
        mixed = [ops.attend(ops.embed(rows), layer) for layer, rows in enumerate(self._rows)]
        return ops.linear(ops.select_logit_rows(mixed[-1]), self._same)

    def take(self, tokens):
        return [self.free.pop() for _ in range(0, tokens, self.cache.page_tokens)]

    def given(self, tokens):
        """[tokens, layers, 2, kv_heads, head_dim]"""
        keys, values = self.tables[:, tokens, self.cache.heads :].float().chunk(2, dim=2)
        return torch.stack([self.spread(keys), values], 2).transpose(0, 1)

    def spread(self, layers):
        return torch.stack([head.spread(heads) for head, heads in zip(self.formats, layers, strict=True)])

    def stored(self, tokens):
        """The same, as the formats define them."""
        layers = zip(self.formats, self.given(tokens).unbind(1), strict=True)
        return torch.stack([head.unpack(head.pack(kv)) for head, kv in layers], 1)

    def fill(self, pages, tokens):
        """Writes whole pages, with NaN and infinity in the slots after the tokens."""
        values = torch.full((len(pages), *self.cache.page_shape), torch.nan, dtype=self.cache.dtype)
        values[:, ::2] = torch.inf
        values.flatten(0, 1)[: len(tokens)] = self.given(tokens)
        for page, part in zip(pages, values.to(self.kernels.device), strict=True):
            self.kernels.write_page(self.cache, page, part)

    def read(self, pages):
        return torch.cat([self.kernels.read_page(self.cache, page) for page in pages]).cpu()

    def dense(self, before, span):
        """The last layer's output, and each token's mean weights. `before` is the tokens in the earlier slots."""
        tokens, cache = before + span.tokens, self.cache
        visible = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
        for node, mask in enumerate(span.masks, len(tokens) - len(span.masks)):
            visible[node, span.context_len :] = torch.tensor(
                [mask >> i & 1 for i in range(len(tokens) - span.context_len)]
            )
        k, v = self.stored(tokens).double().repeat_interleave(cache.heads // cache.kv_heads, dim=3).unbind(2)
        scores = torch.einsum("lqhd,klhd->lhqk", self.spread(self.tables[:, span.tokens, : cache.heads].double()), k)
        weights = (scores / cache.head_dim**0.5).masked_fill(~visible[len(before) :], -torch.inf).softmax(3)
        return torch.einsum("hqk,khd->qhd", weights[-1], v[:, -1]).flatten(1), weights.mean((0, 1))


def span_of(pages, start, tokens, masks=(), observed_tokens=0):
    size, sampling_metadata = len(tokens), [SamplingMetadata(0, 1, 0, 0)] * len(tokens)
    return SequenceSlice(
        pages,
        start,
        list(tokens),
        [0] * size,
        start + size - len(masks),
        list(masks),
        sampling_metadata,
        observed_tokens,
    )


def worst(got, expected):
    """The worst row's error, against its length."""
    got = torch.as_tensor(got).double().cpu()
    assert got.shape == expected.shape
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(torch.inf).max().item()


class KvChecks:
    """A subclass gives the fixture `kernels`."""

    @pytest.mark.parametrize("kind", KvDtype)
    def test_attention_and_tallies_match_dense_arithmetic(self, kernels, kind):
        bench = Bench(kernels, kind)
        befores = [list(range(70)), list(range(70, 75)), [76, 77], list(range(80, 111))]
        pages = [bench.take(size) for size in (77, 6, 28, 32)]
        for table, before in zip(pages, befores, strict=True):
            bench.fill(table, before)
        plan = [
            span_of(pages[0], 70, range(120, 127), MASKS, observed_tokens=6),
            span_of(pages[1], 5, [130]),
            span_of(pages[2], 2, range(140, 166), observed_tokens=15),
            span_of(pages[3], 31, [190], observed_tokens=1),
        ]
        mixed, weights = zip(*map(bench.dense, befores, plan), strict=True)
        expected = [weights[0][1:], weights[2][11:].sum(0, keepdim=True), weights[3]]
        # Alone, the first span has its keys split among blocks on a GPU.
        for spans, attention_scores in ((slice(4), expected), (slice(1), expected[:1]), (slice(1, 2), [])):
            assert worst(bench.run(plan[spans]), torch.cat(mixed[spans])) < 2e-5
            for tally, wanted in zip(bench.run.attention_scores, attention_scores, strict=True):
                assert tally.dtype == "float32" and worst(tally, wanted) < 2e-5

    @pytest.mark.parametrize("kind", KvDtype)
    def test_a_page_reads_as_the_formats_define_and_can_be_written_elsewhere(self, kernels, kind):
        dtype = torch.float32 if kind == KvDtype.FP4 else torch.float16  # spread keys are not exact in 16 bits
        bench, tokens = Bench(kernels, kind, dtype), list(range(35))
        pages, (copy,) = bench.take(35), bench.take(1)
        bench.fill(pages[:1], tokens[:31])
        bench.run([span_of(pages, 31, tokens[31:])])
        values = bench.read(pages)
        assert values.dtype == dtype and torch.equal(values[:35], bench.stored(tokens).to(dtype))
        kernels.write_page(bench.cache, copy, kernels.read_page(bench.cache, pages[1]))
        assert worst(bench.read([copy])[:3], values[32:35].double()) < 2e-3
        assert (bench.cache.memory[bench.free] == 255).all()

    @pytest.mark.parametrize("kind", KvDtype)
    def test_moves_take_effect_in_the_order_of_their_calls(self, kernels, kind):
        """A path is kept, its sequence is thinned in place, and another is copied into the page that this frees."""
        bench, tokens, others = Bench(kernels, kind), list(range(70)), list(range(100, 120))
        pages, other_pages = bench.take(70), bench.take(20)
        bench.fill(pages, tokens)
        bench.fill(other_pages, others)
        kernels.move(bench.cache, other_pages, [(19, 18)])
        kernels.move(bench.cache, pages, [(67, 65), (69, 66)])
        kernels.move(bench.cache, pages, [])
        kept = [0, 1, *range(30, 64, 7), 65, 66]
        kernels.move(bench.cache, pages[:1] + pages, [(32 + slot, place) for place, slot in enumerate(kept)])
        kernels.move(bench.cache, pages[2:] + other_pages, [(32 + 18, 0), (32 + 19, 1)])
        kernels.flush()
        tokens[65:67] = 67, 69
        assert torch.equal(bench.read(pages[:1])[: len(kept)], bench.stored([tokens[slot] for slot in kept]))
        assert torch.equal(bench.read(pages[2:])[:2], bench.stored([119, 119]))

    @pytest.mark.parametrize("kind", [KvDtype.FP8, KvDtype.INT8, KvDtype.FP4])
    @pytest.mark.parametrize("full", [frozenset({7}), frozenset(range(LAYERS))])
    def test_ties_zeros_and_extremes_are_stored_as_defined_with_no_full_layer_or_all(self, kernels, kind, full):
        bench = Bench(kernels, kind, full=full)
        top = HeadFormat(kind, torch.float32, 32).top
        heads = bench.tables[:, :32, bench.cache.heads :]
        heads[:, 1:20] *= torch.logspace(-12, 6, 19)[:, None, None]
        heads[:, 20:] = (heads[:, 20:].sin() * top * 4).round() / 4
        heads[:, 0], heads[:, 20:, :, ::16] = 0, top
        heads[:, 30:, :, 1:16] = torch.arange(1, 16) / 1024  # between the least numbers of fp8
        bench.fill([3], list(range(32)))
        assert torch.equal(bench.read([3]), bench.stored(list(range(32))))

    def test_only_a_tallied_cache_can_be_watched(self, kernels):
        with pytest.raises(AssertionError, match="return_attention_scores"):
            Bench(kernels, KvDtype.AUTO, return_attention_scores=False).run([span_of([0], 0, [1], observed_tokens=1)])

"""Checks of the KV cache that each back end must pass. They use nothing but the kernel interface."""

import random

import pytest
import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.forward_batch import GREEDY, ForwardBatch, SequenceSlice
from specfleet_engine.kernels.interface import KvCache
from specfleet_engine.kernels.kv_formats import HeadFormat

LAYERS = 3
POSITIONS = 256
FULL = frozenset({1})
MASKS = [0b1, 0b10, 0b101, 0b1101, 0b10010]
"""Five tree nodes, with two forks."""


class AttentionModel:
    """A model of attention alone, whose queries, keys and values are rows of a table. Its pages start out as NaN."""

    def __init__(
        self, kernels, kind, dtype=torch.float32, shape=(4, 2, 32), full=FULL, pages=12, return_attention_scores=True
    ):
        page_tokens = 32
        self.kernels = kernels
        (heads, kv_heads, dim) = shape
        device = kernels.device
        self.formats = [HeadFormat(KvDtype.AUTO if n in full else kind, torch.float32, dim) for n in range(LAYERS)]
        page_bytes = 2 * kv_heads * page_tokens * sum(head._replace(dtype=dtype).size_bytes for head in self.formats)
        memory = kernels.allocate(pages * page_bytes).view(pages, -1).fill_(255)
        rope = torch.tensor([1.0, 0.0], device=device)[:, None].repeat(POSITIONS, 1, 1, dim // 2)  # it rotates nothing
        self.cache = KvCache(
            memory,
            rope,
            dtype,
            page_tokens,
            LAYERS,
            *shape,
            kv_dtype=kind,
            full_layers=full,
            return_attention_scores=return_attention_scores,
        )
        tables = torch.randn(LAYERS, POSITIONS, heads + 2 * kv_heads, dim, generator=torch.Generator().manual_seed(0))
        tables[:, :, heads:, 3] *= 3
        tables[:, :, heads + kv_heads :] *= torch.logspace(-2, 1, POSITIONS).flip(0)[:, None, None]
        self.tables = tables.to(dtype)
        self._rows = self.tables.flatten(2).to(device)
        self._identity = kernels.pack(torch.eye(heads * dim, dtype=dtype), int8=False)
        self.program = kernels.compile(self._forward, self.cache, 128)
        self.free = random.Random(0).sample(range(pages), pages)

    def _forward(self, ops):
        """Gives the last layer's attention."""
        outputs = [ops.attend(ops.embed(rows), layer) for layer, rows in enumerate(self._rows)]
        return ops.linear(ops.select_logit_rows(outputs[-1]), self._identity)

    def take(self, tokens):
        """Takes enough free pages for that many tokens."""
        return [self.free.pop() for _ in range(0, tokens, self.cache.page_tokens)]

    def given(self, tokens):
        """The tokens' keys and values before quantisation: [tokens, layers, 2, kv_heads, head_dim]."""
        keys, values = self.tables[:, tokens, self.cache.heads :].float().chunk(2, dim=2)
        return torch.stack([self.hadamard(keys), values], 2).transpose(0, 1)

    def hadamard(self, layers):
        return torch.stack([head.hadamard(heads) for head, heads in zip(self.formats, layers, strict=True)])

    def stored(self, tokens):
        """The tokens' keys and values after a round trip through their formats."""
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

    def run(self, slices):
        return self.program(ForwardBatch.of(slices))

    def dense(self, context, seq_slice):
        """The last layer's output, and each token's mean weights. `context` is the tokens in the earlier slots."""
        tokens = context + seq_slice.tokens
        cache = self.cache
        visible = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
        for node, mask in enumerate(seq_slice.masks, len(tokens) - len(seq_slice.masks)):
            visible[node, seq_slice.context_len :] = torch.tensor(
                [mask >> i & 1 for i in range(len(tokens) - seq_slice.context_len)]
            )
        k, v = self.stored(tokens).double().repeat_interleave(cache.heads // cache.kv_heads, dim=3).unbind(2)
        scores = torch.einsum(
            "lqhd,klhd->lhqk", self.hadamard(self.tables[:, seq_slice.tokens, : cache.heads].double()), k
        )
        weights = (scores / cache.head_dim**0.5).masked_fill(~visible[len(context) :], -torch.inf).softmax(3)
        return torch.einsum("hqk,khd->qhd", weights[-1], v[:, -1]).flatten(1), weights.mean((0, 1))


def slice_of(pages, start, tokens, masks=(), observed_tokens=0):
    size = len(tokens)
    sampling_metadata = [GREEDY] * len(tokens)
    return SequenceSlice(
        pages,
        start,
        tokens=list(tokens),
        positions=[0] * size,
        context_len=start + size - len(masks),
        masks=list(masks),
        sampling_metadata=sampling_metadata,
        observed_tokens=observed_tokens,
    )


def worst_row_error(got, expected):
    """The greatest relative error of any row."""
    got = torch.as_tensor(got).double().cpu()
    assert got.shape == expected.shape
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(torch.inf).max().item()


class KvChecks:
    """The checks. A subclass provides the fixture `kernels`."""

    @pytest.mark.parametrize("kind", KvDtype)
    def test_attention_and_its_scores_match_dense_arithmetic(self, kernels, kind):
        model = AttentionModel(kernels, kind)
        contexts = [list(range(70)), list(range(70, 75)), [76, 77], list(range(80, 111))]
        pages = [model.take(size) for size in (77, 6, 28, 32)]
        for table, context in zip(pages, contexts, strict=True):
            model.fill(table, context)
        batch = [
            slice_of(pages[0], 70, range(120, 127), MASKS, observed_tokens=6),
            slice_of(pages[1], 5, [130]),
            slice_of(pages[2], 2, range(140, 166), observed_tokens=15),
            slice_of(pages[3], 31, [190], observed_tokens=1),
        ]
        outputs, weights = zip(*map(model.dense, contexts, batch), strict=True)
        expected = [weights[0][1:], weights[2][11:].sum(0, keepdim=True), weights[3]]
        # Alone, the first seq_slice has its keys split among blocks on a GPU.
        for slices, attention_scores in ((slice(4), expected), (slice(1), expected[:1]), (slice(1, 2), [])):
            assert worst_row_error(model.run(batch[slices]), torch.cat(outputs[slices])) < 2e-5
            for scores, wanted in zip(model.program.attention_scores, attention_scores, strict=True):
                assert scores.dtype == "float32" and worst_row_error(scores, wanted) < 2e-5

    @pytest.mark.parametrize("kind", KvDtype)
    def test_a_page_reads_as_the_formats_define_and_can_be_written_elsewhere(self, kernels, kind):
        dtype = torch.float32 if kind == KvDtype.FP4 else torch.float16  # rotated keys are not exact in 16 bits
        model = AttentionModel(kernels, kind, dtype)
        tokens = list(range(35))
        pages = model.take(35)
        (copy,) = model.take(1)
        model.fill(pages[:1], tokens[:31])
        model.run([slice_of(pages, 31, tokens[31:])])
        values = model.read(pages)
        assert values.dtype == dtype and torch.equal(values[:35], model.stored(tokens).to(dtype))
        kernels.write_page(model.cache, copy, kernels.read_page(model.cache, pages[1]))
        assert worst_row_error(model.read([copy])[:3], values[32:35].double()) < 2e-3
        assert (model.cache.memory[model.free] == 255).all()

    @pytest.mark.parametrize("kind", KvDtype)
    def test_moves_take_effect_in_the_order_of_their_calls(self, kernels, kind):
        """A path is kept, its sequence is compacted in place, and another is copied into the page that this frees."""
        model = AttentionModel(kernels, kind)
        tokens = list(range(70))
        others = list(range(100, 120))
        pages = model.take(70)
        other_pages = model.take(20)
        model.fill(pages, tokens)
        model.fill(other_pages, others)
        kernels.move(model.cache, other_pages, [(19, 18)])
        kernels.move(model.cache, pages, [(67, 65), (69, 66)])
        kernels.move(model.cache, pages, [])
        kept = [0, 1, *range(30, 64, 7), 65, 66]
        kernels.move(model.cache, pages[:1] + pages, [(32 + slot, place) for place, slot in enumerate(kept)])
        kernels.move(model.cache, pages[2:] + other_pages, [(32 + 18, 0), (32 + 19, 1)])
        kernels.flush()
        tokens[65:67] = 67, 69
        assert torch.equal(model.read(pages[:1])[: len(kept)], model.stored([tokens[slot] for slot in kept]))
        assert torch.equal(model.read(pages[2:])[:2], model.stored([119, 119]))

    @pytest.mark.parametrize("kind", [KvDtype.FP8, KvDtype.INT8, KvDtype.FP4])
    @pytest.mark.parametrize("full", [frozenset({7}), frozenset(range(LAYERS))])
    def test_ties_zeros_and_extremes_are_stored_as_defined_with_no_full_layer_or_all(self, kernels, kind, full):
        model = AttentionModel(kernels, kind, full=full)
        max_value = HeadFormat(kind, torch.float32, 32).max_value
        heads = model.tables[:, :32, model.cache.heads :]
        heads[:, 1:20] *= torch.logspace(-12, 6, 19)[:, None, None]
        heads[:, 20:] = (heads[:, 20:].sin() * max_value * 4).round() / 4
        heads[:, 0] = 0
        heads[:, 20:, :, ::16] = max_value
        heads[:, 30:, :, 1:16] = torch.arange(1, 16) / 1024  # between the least numbers of fp8
        model.fill([3], list(range(32)))
        assert torch.equal(model.read([3]), model.stored(list(range(32))))

    def test_observed_tokens_need_a_cache_that_returns_attention_scores(self, kernels):
        with pytest.raises(AssertionError, match="return_attention_scores"):
            AttentionModel(kernels, KvDtype.AUTO, return_attention_scores=False).run(
                [slice_of([0], 0, [1], observed_tokens=1)]
            )

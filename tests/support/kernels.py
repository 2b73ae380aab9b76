"""Runs a model on one back end, to compare its logits with those of transformers."""

import random
from dataclasses import dataclass

import pytest
import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.cpu.backend import CpuKernels
from specfleet_engine.kernels.cpu.library import usable_variants
from specfleet_engine.kernels.forward_batch import GREEDY, ForwardBatch, SequenceSlice, pack_sampling
from specfleet_engine.kernels.reference import ReferenceKernels
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.kv_sizes import kv_cache, kv_token_bytes
from specfleet_engine.models.registry import load_model
from tests.support.tiny_models import VOCAB
from tests.support.trees import Tree

BUILDS = usable_variants()
BACKENDS = ["reference", *BUILDS]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
SHAPES = {
    "small heads": {},
    "ragged chunks": {"hidden_size": 576, "intermediate_size": 544, "num_attention_heads": 9, "num_key_value_heads": 3},
    "wide heads, tied": {"head_dim": 128, "num_key_value_heads": 4, "tie_word_embeddings": True},
    "scaled rope": {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
}


def full_only(*values):
    """A parameter set that `make test` leaves to `make test-full`."""
    return pytest.param(*values, marks=pytest.mark.full)


def kernels_for(backend):
    return ReferenceKernels(torch.device("cpu")) if backend == "reference" else CpuKernels(backend, threads=3)


def sample(kernels, logits, sampling_metadata, vocabulary, width):
    """Each row's `TopK`."""
    return kernels.sample(logits, pack_sampling(sampling_metadata), vocabulary, width)().rows()


@dataclass
class MetaProcessGroup:
    """A `ProcessGroup` for tensors on the meta device. It checks their shapes, and counts the all-reduces."""

    size: int
    rank: int = 0
    all_reduces: int = 0

    def all_reduce(self, x):
        assert x.is_meta and x.is_contiguous()
        self.all_reduces += 1

    def all_gather(self, x, into):
        assert x.is_contiguous() and into.is_contiguous() and into.shape == (self.size * len(x), x.shape[1])


class Rig:
    """A model over shuffled pages that start out full of NaN. `backend` is one of `BACKENDS`, or the kernels."""

    def __init__(
        self, model, backend, dtype=torch.float32, int8=False, page_tokens=32, kind=KvDtype.AUTO, lora_slots=0
    ):
        folder = fetch(model)
        self.kernels = kernels_for(backend) if isinstance(backend, str) else backend
        config = read_config(folder)
        memory = self.kernels.allocate(32 * page_tokens * kv_token_bytes(config, dtype, kind)).view(32, -1).fill_(255)
        self.cache = kv_cache(config, memory, dtype, page_tokens, 512, kind)
        self.model = load_model(config, Weights(folder, dtype), self.kernels, int8=int8)
        if lora_slots:
            self.model.enable_lora(lora_slots, max_rank=24)
        self._logits = self.kernels.compile(self.model, self.cache, 512)
        self.vocabulary = config.vocabulary
        pages = random.Random(0).sample(range(32), 32)
        self.pages = pages[:16]
        self.other_pages = pages[16:]

    def logits(self, *slices):
        return self._logits(ForwardBatch.of(slices))[:, : self.vocabulary].float().clone()

    def line(self, tokens, start=0, pages=None):
        """A slice of plain context tokens, each of which gets logits."""
        end = start + len(tokens)
        return SequenceSlice(
            pages or self.pages,
            start,
            tokens=tokens,
            positions=list(range(start, end)),
            context_len=end,
            masks=[],
            sampling_metadata=[GREEDY] * len(tokens),
        )

    def fork(self, tree, start):
        """A slice that holds a draft tree, whose root is at slot `start`."""
        positions = [start + depth for depth in tree.depths]
        return SequenceSlice(
            self.pages,
            start,
            tokens=tree.tokens,
            positions=positions,
            context_len=start + 1,
            masks=tree.attention_masks(),
            sampling_metadata=[GREEDY] * len(positions),
        )


def some_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def random_tree(root, nodes):
    tree = Tree(root)
    rng = random.Random(nodes)
    while tree.num_drafts < nodes:
        tree.add(rng.randrange(max(0, tree.num_drafts - 5), tree.num_drafts + 1), rng.randrange(VOCAB))
    return tree


def path_to(tree, node):
    """The nodes from the root to `node`, both included."""
    return [*path_to(tree, tree.parents[node]), node] if node else [0]


def error(logits, expected):
    """The relative error, in the Euclidean norm."""
    return ((logits - expected).norm() / expected.norm()).item()

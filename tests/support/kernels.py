"""Runs a model on one back end, to compare its logits with those of transformers."""

import random

import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.checkpoint.hub import fetch
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.cpu.backend import CpuKernels
from specfleet_engine.kernels.cpu.library import usable_variants
from specfleet_engine.kernels.forward_batch import SamplingMetadata, SequenceSlice
from specfleet_engine.kernels.reference import ReferenceKernels
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.llama import Llama
from specfleet_engine.speculation.tree import Tree
from tests.support.tiny_models import VOCAB

BUILDS = usable_variants()
BACKENDS = ["reference", *BUILDS]
GREEDY = SamplingMetadata(0, 1, 0, 0)
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
SHAPES = {
    "small heads": {},
    "ragged chunks": {"hidden_size": 576, "intermediate_size": 544, "num_attention_heads": 9, "num_key_value_heads": 3},
    "wide heads, tied": {"head_dim": 128, "num_key_value_heads": 4, "tie_word_embeddings": True},
    "scaled rope": {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
}


def kernels_for(backend):
    return ReferenceKernels(torch.device("cpu")) if backend == "reference" else CpuKernels(backend, threads=3)


class Rig:
    """A model over shuffled pages that start out full of NaN."""

    def __init__(self, model, backend, dtype=torch.float32, int8=False, page_tokens=32, kind=KvDtype.AUTO):
        folder, self.kernels = fetch(model), kernels_for(backend)
        config = read_config(folder)
        memory = self.kernels.allocate(32 * page_tokens * config.token_bytes(dtype, kind)).view(32, -1).fill_(255)
        self.cache = config.cache(memory, dtype, page_tokens, 512, kind)
        self._logits = self.kernels.compile(Llama(config, Weights(folder, dtype), self.kernels, int8), self.cache, 512)
        self.vocabulary = config.vocabulary
        pages = random.Random(0).sample(range(32), 32)
        self.pages, self.other_pages = pages[:16], pages[16:]

    def logits(self, *plan):
        return self._logits(list(plan))[:, : self.vocabulary].float().clone()

    def line(self, tokens, start=0, pages=None):
        end = start + len(tokens)
        return SequenceSlice(
            pages or self.pages, start, tokens, list(range(start, end)), end, [], [GREEDY] * len(tokens)
        )

    def fork(self, tree, start):
        positions = [start + depth for depth in tree.depths]
        return SequenceSlice(
            self.pages, start, tree.tokens, positions, start + 1, tree.masks(), [GREEDY] * len(positions)
        )


def some_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def random_tree(root, nodes):
    tree, probability = Tree(root), random.Random(nodes)
    while tree.num_drafts < nodes:
        tree.add(
            probability.randrange(max(0, tree.num_drafts - 5), tree.num_drafts + 1), probability.randrange(VOCAB), 0.5
        )
    return tree


def path_to(tree, node):
    return [*path_to(tree, tree.parents[node]), node] if node else [0]


def error(logits, expected):
    return ((logits - expected).norm() / expected.norm()).item()

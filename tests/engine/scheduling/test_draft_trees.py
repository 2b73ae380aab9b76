"""The batch's trees in arrays, against one plain tree for each sequence."""

import math
import random

import numpy as np
import pytest

from specfleet_engine.scheduling.draft_forest import DraftForest
from specfleet_engine.scheduling.draft_trees import DraftTrees
from specfleet_engine.util.arrays import ints
from tests.support.trees import split_trees

ROOTS = 5
TOKENS = 3


def random_forest(rng, nodes):
    """Returns a forest, and the probability that each edge was last given, by the root and the tokens down to it."""
    forest = DraftForest(ints(range(ROOTS)))
    edges = {}
    for _ in range(nodes):
        parent = rng.randrange(len(forest))
        token = rng.randrange(TOKENS)
        probability = rng.choice([1, rng.random()])
        edges[forest.owners[parent], *forest.path_tokens(parent), token] = probability
        forest.add(parent, token, probability)
    return forest, edges


def by_probability(forest):
    return ROOTS + np.argsort(-forest.probabilities[ROOTS:], kind="stable")


@pytest.mark.parametrize("seed", range(20))
def test_a_path_is_added_once_and_is_as_likely_as_the_product_of_its_edges(seed):
    forest, edges = random_forest(random.Random(seed), 100)
    assert len(forest) == ROOTS + len(edges)
    for node in range(ROOTS, len(forest)):
        path = (forest.owners[node], *forest.path_tokens(node))
        assert forest.probabilities[node] == math.prod(edges[path[:end]] for end in range(2, len(path) + 1))


@pytest.mark.parametrize("seed", range(40))
def test_the_masks_and_the_accepted_paths_are_those_of_each_tree_alone(seed):
    rng = random.Random(seed)
    forest, _ = random_forest(rng, 80)
    trees = DraftTrees(forest, by_probability(forest)[: rng.randrange(60)])
    sampled = ints(rng.randrange(TOKENS) for _ in trees.tokens)
    usable = np.array([rng.random() < 0.9 for _ in trees.tokens])
    expected = []
    for root, tree in zip(trees.roots, split_trees(trees), strict=True):
        assert trees.masks[root : root + len(tree.tokens)].tolist() == [0, *tree.attention_masks()]
        expected.append([])
        node = 0
        while node is not None and usable[root + node]:
            expected[-1].append(root + node)
            node = tree.children[node].get(sampled[root + node])
    paths = trees.accept(sampled, usable)
    assert [path.tolist() for path in np.split(paths.rows, paths.lengths.cumsum()[:-1])] == expected
    assert (paths.tokens == sampled[paths.rows]).all()

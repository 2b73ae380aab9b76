import functools
import random
from types import SimpleNamespace

import torch

from specfleet_engine.speculation.proposers.tree_growth import TreeGrowth
from tests.support.costs import assume_costs
from tests.support.engine import ask, build, fixed, run
from tests.support.head_training import PROMPT_TOKENS, DFlash, Eagle, Medusa, Teacher, save_target, train
from tests.support.tiny_models import VOCAB

NEAR_TIE = 2e-3
_CHECKED = 60


@functools.cache
def train_heads(root):
    """A target with a trained head of each kind, and an engine that serves the target alone."""
    teacher = Teacher(target := save_target(root / "target"))
    states = teacher.states(ids := teacher.texts(256, seed=0))
    known = torch.tensor([token for token in range(VOCAB) if token % 16 != 5])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        heads = {"medusa": Medusa(), "eagle": Eagle(teacher.table, known)}
        heads["dflash"] = DFlash(teacher, known, block_size=4, windows=[None])
        folders = {kind: train(head, states, ids, 120).save(root / kind) for kind, head in heads.items()}
    plain = build(target, kv_size="8Mi", max_tokens=64)
    return SimpleNamespace(target=target, teacher=teacher, heads=heads, folders=folders, known=known, plain=plain)


def serve(trained, draft, **settings):
    usual = {"kv_size": "8Mi", "max_tokens": 64, "draft_quantization": "none"}
    return assume_costs(build(trained.target, draft, **usual | settings))


def check_head(trained, head, folder, k=3, requests=None, **settings):
    """Serves the head in `folder`, whose choices must be those of `head`. Returns what was predicted."""
    engine = serve(trained, folder, **settings)
    seen = watch_predictions(engine)
    requests = requests or unseen(2, max_tokens=8)
    assert run(engine, requests, fixed(k)) == run(trained.plain, requests)
    check_predictions(trained.teacher, head, seen)
    return seen


def unseen(count, length=PROMPT_TOKENS, **sampling):
    """Prompts that the heads were not trained on."""
    prompts = torch.randint(2, 258, (count, length), generator=torch.Generator().manual_seed(1))
    return [ask(tuple(prompt), **{"max_tokens": 20} | sampling) for prompt in prompts.tolist()]


def watch_predictions(engine):
    """A list that gains, for every node that the head is run on: the known tokens, the path, and the head's choices."""
    seen = []
    proposer = engine.speculator.draft
    growth_of = proposer._growth_of

    def watched_growth_of(sizer):
        growth = growth_of(sizer)
        forest = sizer.forest

        def expand(nodes, choices, min_probability):
            for node, top_k in zip(nodes.tolist(), choices.rows(), strict=True):
                seen.append((tuple(sizer.sequences[forest.owners[node]].tokens), forest.path_tokens(node), top_k))
            TreeGrowth.expand(growth, nodes, choices, min_probability)

        growth.expand = expand
        return growth

    proposer._growth_of = watched_growth_of
    return seen


@torch.no_grad()
def check_predictions(teacher, head, seen):
    """A sample of the greedy choices, and their probabilities, must be those of the head in plain PyTorch."""
    assert seen
    seen = random.Random(0).sample(seen, min(len(seen), _CHECKED))
    longest = max(len(known) + len(path) for known, path, _ in seen)
    ids = torch.tensor([(*known, *path) + (0,) * (longest - len(known) - len(path)) for known, path, _ in seen])
    levels = list(head(teacher.states(ids), ids))
    for row, (known, path, choices) in enumerate(seen):
        probabilities = levels[len(path)][row, len(known) - 2].softmax(0)
        assert probabilities[choices.tokens[0]] > probabilities.max() * (1 - NEAR_TIE)
        torch.testing.assert_close(
            torch.tensor(choices.probabilities), probabilities[choices.tokens], atol=1e-6, rtol=NEAR_TIE
        )

import random

import torch

from tests.support.costs import assume_costs
from tests.support.engine import ask, build
from tests.support.head_training import PROMPT_TOKENS

NEAR_TIE = 2e-3
_CHECKED = 60


def serve(trained, draft, **settings):
    usual = {"kv_size": "8Mi", "max_tokens": 64, "draft_quantization": "none"}
    return assume_costs(build(trained.target, draft, **usual | settings))


def unseen(count, length=PROMPT_TOKENS, **sampling):
    """Prompts that the heads were not trained on."""
    prompts = torch.randint(2, 258, (count, length), generator=torch.Generator().manual_seed(1))
    return [ask(tuple(prompt), **{"max_tokens": 20} | sampling) for prompt in prompts.tolist()]


def watch_predictions(engine):
    """A list that gains, for every node that the head is run on: the known tokens, the path, and the head's choices."""
    seen = []
    model = engine.speculator.draft
    predict = model._predict

    def recording(sizer, frontier):
        choices = predict(sizer, frontier)
        nodes = [(sizer.sequences[root], node) for root, nodes in frontier.items() for node in nodes]
        for (sequence, node), top_k in zip(nodes, choices.rows(), strict=True):
            seen.append((tuple(sequence.tokens), sizer.forest.path_tokens(node), top_k))
        return choices

    model._predict = recording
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
        assert probabilities[choices.tokens[0]] > probabilities.max() - NEAR_TIE
        torch.testing.assert_close(
            torch.tensor(choices.probabilities), probabilities[choices.tokens], atol=NEAR_TIE, rtol=0
        )

"""Held-out acceptance of a draft after one epoch on the same captured replies, with each of several losses.

python -m benchmarks.losses STORE
"""

import argparse
import time

import torch
from torch.nn import functional

from benchmarks.command import count, run
from specfleet_api.settings import DraftQuantization
from specfleet_engine.learning.batches import Labels
from specfleet_engine.learning.dataset import select
from specfleet_engine.learning.examples import first_within, reply_tokens
from specfleet_engine.learning.loss import distillation_loss, target_distribution
from specfleet_engine.learning.model import Draft, open_trainable
from specfleet_engine.learning.scoring import margin, score
from specfleet_engine.learning.trainer import Trainer
from specfleet_store.samples import sample_files
from specfleet_store.store import open_store

_READ_TOKENS = 60_000
"""More is read than is trained on, so that more is held out."""


def hard_labels(logits: torch.Tensor, labels: Labels) -> torch.Tensor:
    return functional.cross_entropy(logits, labels.tokens, reduction="none")


def overlap(logits: torch.Tensor, labels: Labels) -> torch.Tensor:
    ids, probabilities = target_distribution(labels)
    return torch.minimum(probabilities, logits.softmax(1).gather(1, ids)).sum(1)


LOSSES = {
    "Cross-entropy on the target's top 8, sharpened (specfleet's)": distillation_loss,
    "Cross-entropy on the text alone": hard_labels,
    "-log(overlap)": lambda logits, labels: -overlap(logits, labels).clamp_min(1e-30).log(),
    "1 - overlap, and a quarter of the first": (
        lambda logits, labels: 1 - overlap(logits, labels) + distillation_loss(logits, labels) / 4
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="what specfleet serve --capture has filled")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=count, default=8000, help="reply tokens to train on")
    args = parser.parse_args()
    source = open_trainable(args.draft, None)
    store = open_store(args.store)
    dataset = select(
        store,
        sample_files(store),
        pieces=source.tokenizer.vocabulary,
        vocabulary=source.full_config.vocabulary,
        max_tokens=max(args.tokens, _READ_TOKENS),
        parent=None,
    )
    examples = first_within(dataset.training, args.tokens)
    tokens = [reply_tokens(reply) for reply in dataset.held_out]
    print(f"{reply_tokens(examples)} tokens are trained on, and {sum(tokens)} held out.\n")
    print("| Loss | Before | After | Margin | CPU seconds |\n|---|---|---|---|---|")
    before: list[float] = []
    for name, loss in LOSSES.items():
        draft = Draft(source, torch.device("cpu"), DraftQuantization.AUTO)
        before = before or score(draft, dataset.held_out)
        trainer = Trainer(draft, examples, acceptance=sum(before) / sum(tokens), epochs=1, loss=loss)
        started_s = time.process_time()
        while trainer.done_steps < trainer.steps:
            trainer.step()
        cpu_s = time.process_time() - started_s
        after = score(draft, dataset.held_out)
        figures = [sum(before) / sum(tokens), sum(after) / sum(tokens), margin(before, after, tokens)]
        print(f"| {name} |", *(f"{figure:.3f} |" for figure in figures), f"{cpu_s:.0f} |", flush=True)
        del trainer, draft


if __name__ == "__main__":
    run(main)

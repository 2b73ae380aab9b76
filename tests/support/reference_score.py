"""The check's score by transformers, as an oracle for both runtimes."""

import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from specfleet_store.check_text import PASSAGES


@torch.no_grad()
def reference_score(folder):
    """For a tokenizer that adds no token of its own, and a context that holds each passage."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    nats = 0
    for passage in PASSAGES:
        tokens = torch.tensor([tokenizer.encode(passage)])
        nats += model(tokens, labels=tokens).loss.item() * (tokens.shape[1] - 1)
    return nats / math.log(2) / len("".join(PASSAGES).encode())

"""Samples as an engine would capture them, made with transformers alone."""

from pathlib import Path

import torch

from specfleet_engine.tokenizer.tokenizer import Tokenizer
from specfleet_store.samples import Origin, Sample
from tests.support.engine import oracle
from tests.support.tiny_models import VOCAB


def origin_of(model, name="org/target"):
    tokenizer = Tokenizer(Path(model))
    return Origin.of(name, tokenizer.size, tokenizer.vocabulary.__getitem__)


@torch.no_grad()
def greedy_samples(model, count, reply_tokens=16, seed=0):
    """The model's replies to `count` random prompts, which all begin alike."""
    prompts = torch.randint(2, VOCAB, (count, 6), generator=torch.Generator().manual_seed(seed))
    prompts[:, :3] = torch.tensor([1, 50, 60])
    output = oracle(model).generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=False,
        max_new_tokens=reply_tokens,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    top = torch.stack(output.logits, 1).log_softmax(2).topk(8)
    rows = zip(output.sequences.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    return [Sample(tokens[:6], tokens[6:], 0, ids, logprobs) for tokens, ids, logprobs in rows]

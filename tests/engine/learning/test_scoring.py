"""Packs, served weights and acceptance, against transformers, the engine and simulation."""

import math
from dataclasses import replace

import pytest
import torch
from scipy import stats

from specfleet_api.settings import DraftQuantization, StartupError
from specfleet_engine.learning.batches import Labels, packs
from specfleet_engine.learning.examples import cut
from specfleet_engine.learning.loss import distillation_loss, target_distribution
from specfleet_engine.learning.model import Draft, open_trainable
from specfleet_engine.learning.scoring import margin, score
from specfleet_engine.llm import LLM
from specfleet_store.samples import Sample
from tests.support.engine import oracle_logits
from tests.support.replies import greedy_samples
from tests.support.tiny_models import (
    GEMMA3,
    GPT_OSS,
    MISTRAL,
    MIXTRAL,
    OLMO2,
    PHI3,
    QWEN2,
    QWEN3_MOE,
    SMOLLM3,
    save_model,
)

CPU = torch.device("cpu")
GENTLE = {"initializer_range": 0.05}
"""A model with larger weights would magnify the rounding of bfloat16 products."""


def load(model, quantization="none"):
    return Draft(open_trainable(model, None), CPU, DraftQuantization(quantization))


def labels_of(tokens, temperature, probabilities):
    """Rows that share one distribution, over the token ids from 0."""
    logprobs = torch.tensor(probabilities).log().expand(len(tokens), -1)
    ids = torch.arange(len(probabilities)).expand(len(tokens), -1)
    return Labels(torch.tensor(tokens), torch.full((len(tokens),), float(temperature)), ids, logprobs)


@pytest.mark.parametrize(
    "family",
    [{"tie_word_embeddings": True}, MISTRAL, QWEN2, GEMMA3, OLMO2, PHI3, SMOLLM3],
    ids=lambda family: family.get("model_type", "llama"),
)
@torch.no_grad()
def test_a_pack_gives_each_reply_the_logits_that_it_has_alone(tmp_path, family):
    model = save_model(tmp_path, **GENTLE | family)
    shared = [*range(10, 40)]
    samples = [Sample([*shared, 5], [6, 7, 8]), Sample([*shared, 9, 9], [6, 7]), Sample([99], [*range(50)])]
    samples.append(Sample([*shared, 5], [6, 7, 3, 4]))
    (pack,) = packs([example for sample in samples for example in cut(sample)], CPU)
    assert len(pack.tokens) == 96  # 87 distinct prefixes, and padding
    draft = load(model)
    alone = [oracle_logits(model, [*each.prompt, *each.reply])[len(each.prompt) - 1 : -1] for each in samples]
    torch.testing.assert_close(draft.logits(draft.states(pack)), torch.cat(alone), atol=0.03, rtol=0)


@pytest.mark.parametrize("family", [{}, MIXTRAL, QWEN3_MOE], ids=["llama", "mixtral", "qwen3_moe"])
def test_a_draft_is_scored_as_the_engine_rounds_it(tmp_path, family):
    """The replies are the engine's own with this model in int4, so only that format predicts them."""
    model = save_model(tmp_path, **family)
    prompts = [[1, token, 7] for token in range(10, 40)]
    engine = LLM(model, quantization="int4", mode="disabled", device="cpu", threads=1, kv_size="4Mi")
    replies = engine.generate(prompts, temperature=0, max_tokens=10, ignore_eos=True)
    held_out = [list(cut(Sample(prompt, reply.token_ids))) for prompt, reply in zip(prompts, replies, strict=True)]
    assert sum(score(load(model, "int4"), held_out)) / 300 > 0.85
    assert sum(score(load(model, "none"), held_out)) / 300 < 0.7


def test_a_draft_with_attention_sinks_is_refused(tmp_path):
    with pytest.raises(StartupError, match="the trainer has no attention sinks"):
        load(save_model(tmp_path, **GPT_OSS))


def test_auto_is_int8_only_where_the_engine_has_fast_kernels(tiny, tmp_path):
    assert load(tiny.draft, "auto").quantization == "int8"
    assert load(save_model(tmp_path, intermediate_size=100), "auto").quantization == "none"


def test_a_score_counts_the_first_choices_of_each_reply(tiny):
    samples = greedy_samples(tiny.target, 2, reply_tokens=1)
    wrong = replace(samples[1], reply=[samples[1].top_ids[0][-1]])
    assert score(load(tiny.target), [[*cut(samples[0]), *cut(samples[1])], [*cut(wrong)]]) == [2, 0]


@pytest.mark.parametrize("temperature", [0.6, 1, 1.5])
def test_sampled_replies_leave_a_draft_that_is_the_target_as_it_is(temperature):
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().requires_grad_()
    losses = distillation_loss(logits.expand(4, -1), labels_of([0, 1, 2, 3], temperature, [0, 0]))
    (losses * (logits.detach() / temperature).softmax(0)).sum().backward()
    assert logits.grad.abs().max() < 1e-6


@pytest.mark.parametrize(
    ("token", "temperature", "top", "expected"),
    [
        pytest.param(0, 0, [0.6, 0.2], [0.9, 0.1, 0], id="greedy"),
        pytest.param(1, 0, [0.6, 0.2], [0, 1, 0], id="overruled by a grammar"),
        pytest.param(0, 0, [0, 0], [1, 0, 0], id="no logprobs"),
        pytest.param(0, 0.7, [0.6, 0.2], [1, 0, 0], id="sampled"),
    ],
)
def test_what_the_draft_is_taught(token, temperature, top, expected):
    ids, probabilities = target_distribution(labels_of([token], temperature, top))
    assert torch.zeros(3).index_add(0, ids[0], probabilities[0]).tolist() == pytest.approx(expected)


def test_the_margin_is_two_standard_errors_of_the_paired_differences():
    before, after = [1, 9, 4, 6], [3, 10, 4, 9]
    assert math.isclose(margin(before, after, [10] * 4), 2 * stats.sem([0.2, 0.1, 0, 0.3]))

"""Mixtures of experts, and Qwen3's norms, against transformers."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from specfleet_api.settings import StartupError
from specfleet_engine.executor.cost_model import PassSize
from specfleet_engine.models.hf_config import read_config
from tests.support.costs import assume_costs
from tests.support.engine import LOOP, adaptive, ask, build, fixed, oracle, oracle_greedy, oracle_logits, run, solo
from tests.support.kernels import BACKENDS, BUILDS, Rig, error, some_tokens
from tests.support.tiny_models import MIXTRAL, QWEN3_MOE, save_model

FAMILIES = {
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE,
    "partly dense, not normalised": QWEN3_MOE
    | {"norm_topk_prob": False, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "many experts": QWEN3_MOE | {"num_experts": 40, "num_experts_per_tok": 8},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("family"), initializer_range=0.125, **FAMILIES[request.param])


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_match_transformers(model, backend):
    tokens = some_tokens(230)
    expected = oracle_logits(model, tokens)
    rig = Rig(model, backend)
    assert (
        error(torch.cat([rig.logits(rig.line(tokens[:229])), rig.logits(rig.line(tokens[229:], 229))]), expected) < 1e-5
    )
    # Rounding tips the router for a few tokens, so the typical row is judged.
    for rig in (Rig(model, backend, torch.bfloat16), Rig(model, backend, int8=True)):
        assert ((rig.logits(rig.line(tokens)) - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.08


@pytest.mark.parametrize("variant", BUILDS)
def test_cpu_logits_do_not_depend_on_the_batch_by_a_single_bit(model, variant):
    rig = Rig(model, variant, torch.bfloat16)
    tokens = some_tokens(40)
    together = rig.logits(rig.line(some_tokens(50, seed=1), pages=rig.other_pages), rig.line(tokens))[50:]
    assert torch.equal(together, torch.cat([rig.logits(rig.line([token], at)) for at, token in enumerate(tokens)]))


def test_speculation_gives_the_tokens_of_transformers(model):
    engine = assume_costs(build(model, model, kv_size="8Mi"))
    request = ask(LOOP[:40], max_tokens=30)
    expected = oracle_greedy(model, engine.tokenizer.encode(request.prompt), 30)
    assert [solo(engine, [request], policy)[0].tokens for policy in (fixed(4), adaptive())] == [expected] * 2
    sampled = [ask("a", 0.8, seed=seed) for seed in range(3)]
    assert run(engine, sampled, adaptive()) == solo(engine, sampled)
    assert engine.stats.accepted_tokens > 50


def test_memory_counts_every_expert_and_a_token_only_the_chosen(model):
    config = read_config(Path(model))
    stored = sum(w.numel() for w in oracle(model).parameters() if w.dim() > 1)
    table = config.vocabulary * config.hidden
    assert config.weight_bytes(torch.float32, False) == 4 * (stored + config.tied * table)
    experts = config.experts
    idle = len(experts.layers) * (experts.count - experts.chosen) * 3 * experts.intermediate if experts else 0
    assert config.matrix_weights == stored - (not config.tied) * table - idle * config.hidden


def test_the_cost_curve_sees_that_more_tokens_read_more_experts(tmp_path, monkeypatch):
    """A pass is given the time of the experts that its tokens choose."""
    folder = save_model(tmp_path, **QWEN3_MOE | {"num_experts": 32, "num_experts_per_tok": 2, "num_hidden_layers": 1})

    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)

    def read_experts(_, forward_batch, width):
        ids = torch.tensor(forward_batch.tokens)
        (scores,) = oracle(folder)(ids[:, None], output_router_logits=True).router_logits
        clock.now += len(scores.topk(2).indices.unique())
        return lambda: None

    monkeypatch.setattr("specfleet_engine.executor.model_runner.ModelRunner._launch", read_experts)
    monkeypatch.setattr("specfleet_engine.executor.model_runner.time", clock)
    costs = build(folder, kv_size="8Mi").runner.costs
    assert costs.seconds(PassSize(8, 0, 0)) > 4 * costs.seconds(PassSize(1, 0, 0))
    assert costs.seconds(PassSize(64, 0, 0)) <= 32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts_per_tok": 9}, "cannot take 9 of 4 experts"),
        ({"num_local_experts": 5}, r"gate.weight in .* is \[4, 64\], but config.json gives \[5, 64\]"),
    ],
)
def test_a_mixture_that_cannot_be_served_is_named(tmp_path, change, message):
    path = Path(save_model(tmp_path, **MIXTRAL), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StartupError, match=message):
        build(str(tmp_path), max_model_len=200)

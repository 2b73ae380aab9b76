"""A sliding window with trees, quantised caches and eviction."""

import pytest
import torch

from specfleet_api.settings import DraftChoice, KvDtype, StartupError
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES
from tests.support.costs import assume_costs
from tests.support.engine import LOOP, adaptive, ask, build, fixed, oracle_greedy, oracle_logits, run, solo
from tests.support.kernels import BACKENDS, BUILDS, Rig, error, path_to, random_tree, some_tokens
from tests.support.tiny_models import MISTRAL, MIXTRAL, QWEN2, save_model, window

SMALL = {"kv_size": "4Mi", "max_tokens": 64}
EVICTING = SMALL | {"eviction": "H2O", "kv_budget": 64}


@pytest.fixture(scope="module", params=[1, 4, 33])
def model(request, tmp_path_factory):
    """The first two windows are shorter than the trees are deep."""
    return save_model(tmp_path_factory.mktemp("window"), **MISTRAL | {"sliding_window": request.param})


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("biased"), **QWEN2 | window(21))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nodes_window_goes_by_its_position_and_not_its_slot(model, backend):
    rig = Rig(model, backend)
    prompt = some_tokens(64)
    tree = random_tree(prompt[-1], MAX_TREE_NODES)
    rig.logits(rig.line(prompt[:-1]))
    logits = rig.logits(rig.fork(tree, 63))
    for path in (path_to(tree, node) for node, children in enumerate(tree.children) if not children):
        expected = oracle_logits(model, prompt[:-1] + [tree.tokens[node] for node in path])
        assert error(logits[path], expected[63:]) < 1e-4


@pytest.mark.parametrize("variant", BUILDS)
@pytest.mark.parametrize("kind", KvDtype)
def test_cpu_logits_do_not_depend_on_batch_chunking_or_tree_by_a_single_bit(model, variant, kind):
    rig = Rig(model, variant, torch.bfloat16, kind=kind)
    prompt = some_tokens(75)
    tree = random_tree(prompt[-1], 40)
    path = path_to(tree, 40)
    rig.logits(rig.line(prompt[:-1]))
    together = rig.logits(rig.fork(tree, 74), rig.line(some_tokens(100), pages=rig.other_pages))[path]
    tokens = prompt[:-1] + [tree.tokens[node] for node in path]
    one_by_one = torch.cat([rig.logits(rig.line([token], start)) for start, token in enumerate(tokens)])
    assert torch.equal(together, one_by_one[74:])


@pytest.mark.parametrize("variant", BUILDS)
def test_the_cpu_does_not_read_pages_behind_the_window(model, variant):
    rig = Rig(model, variant)
    tokens = some_tokens(101)
    rig.logits(rig.line(tokens[:100]))
    rig.cache.memory[rig.pages[:2]] = 255
    assert error(rig.logits(rig.line(tokens[100:], 100)), oracle_logits(model, tokens)[100:]) < 1e-4


@pytest.mark.parametrize("variant", BUILDS)
@pytest.mark.parametrize("kind", [KvDtype.FP8, KvDtype.INT8, KvDtype.FP4])
def test_a_quantised_cache_gives_what_the_reference_gives(biased, variant, kind):
    """A value at a tie may round the other way, so the typical row is judged."""
    rigs = [Rig(biased, backend, kind=kind) for backend in (variant, "reference")]
    tokens = some_tokens(120)
    logits, expected = (rig.logits(rig.line(tokens)) for rig in rigs)
    assert ((logits - expected).norm(dim=1) / expected.norm(dim=1))[21:].median() < 1e-4


def test_a_draft_and_a_target_need_not_have_the_same_window(tiny, tmp_path):
    sliding = save_model(tmp_path, **MISTRAL)
    prompt = some_tokens(24)
    for target, draft in ((tiny.target, sliding), (sliding, tiny.target)):
        engine = assume_costs(build(target, draft, **SMALL))
        assert run(engine, [ask(tuple(prompt))], adaptive())[0].tokens == oracle_greedy(target, prompt, 40)
        assert 0 < engine.stats.hits < engine.stats.trials


def test_eviction_is_refused_unless_the_window_never_slides(tmp_path):
    model = save_model(tmp_path, **MISTRAL | {"sliding_window": 100})
    with pytest.raises(StartupError, match=r"window of 100 tokens; turn eviction off, or lower .* from 2048 to 100"):
        build(model, **EVICTING)
    engine = build(model, max_model_len=100, **EVICTING)
    request = ask(LOOP[:50], max_tokens=45)
    same_weights = build(save_model(tmp_path / "llama"), **EVICTING)
    assert solo(engine, [request]) == solo(same_weights, [request]) and engine.stats.evicted_tokens


def test_under_eviction_a_mixtrals_length_defaults_to_its_window(tmp_path):
    model = save_model(tmp_path, **MIXTRAL, sliding_window=100)
    evicting = build(model, **EVICTING).info
    plain = build(model, **SMALL).info
    assert (evicting.max_model_len, plain.max_model_len, evicting.fingerprint) == (100, 2048, plain.fingerprint)


def test_under_eviction_a_draft_stops_at_its_window(tiny, biased):
    engine = build(tiny.target, biased, **EVICTING)
    request = ask("a", max_tokens=50)
    assert engine.speculator.draft.runner.max_len == 21
    assert engine.draft_loader.read(engine.draft_loader.open(DraftChoice(biased)))().runner.max_len == 21
    assert run(engine, [request], fixed(3)) == solo(engine, [request])

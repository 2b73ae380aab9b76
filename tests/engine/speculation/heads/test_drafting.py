"""A head drafts what its definition gives, however the engine came by the hidden states. The output stays the same."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.speculation.heads.support import check_predictions, serve, unseen, watch_predictions
from tests.support.adapters import peft_greedy, peft_model, save_adapter
from tests.support.engine import LOOP, adaptive, ask, fixed, forked, run, solo, watch_trees
from tests.support.head_training import HIDDEN, LAYERS, DFlash, Eagle, Medusa, Teacher
from tests.support.kernels import full_only
from tests.support.kv import push_out
from tests.support.tiny_models import GEMMA3, GPT_OSS, MISTRAL, OLMO2, QWEN3_MOE, VOCAB, save_model


def acceptance(engine):
    return engine.stats.hits / engine.stats.trials


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_trained_head_is_accepted_far_above_chance(trained, kind, quantization):
    engine = serve(trained, trained.folders[kind], draft_quantization=quantization)
    requests = unseen(32)
    assert run(engine, requests, fixed(3)) == run(trained.plain, requests)
    print(kind, quantization, acceptance(engine), engine.stats.trials)
    assert acceptance(engine) > 100 / VOCAB
    assert engine.stats.accepted_per_position[2] > engine.stats.drafts / 10
    assert engine.stats.k == 3 and engine.stats.level_cost and all(engine.stats.trials_per_position[:3])


def test_an_untrained_head_changes_nothing_and_is_right_only_by_chance(trained, kind, tmp_path):
    torch.manual_seed(0)
    teacher = trained.teacher
    heads = {"medusa": Medusa(), "eagle": Eagle(teacher.table, trained.known), "dflash": DFlash(teacher)}
    engine = serve(trained, heads[kind].save(tmp_path))
    requests = unseen(32)
    assert run(engine, requests, fixed(3)) == run(trained.plain, requests)
    print(kind, "untrained", acceptance(engine), engine.stats.trials)
    assert acceptance(engine) < 0.1


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_trees_in_a_batch_with_chunked_prompts_and_lookup_hold_the_heads_own_choices(trained, kind, backend):
    engine = serve(trained, trained.folders[kind], backend=backend, max_tokens=24)
    requests = [*unseen(2), ask("a", max_tokens=12), ask(LOOP[:50], max_tokens=12), *unseen(1)]
    seen = watch_predictions(engine)
    trees = watch_trees(engine)
    for _ in range(2):  # the second time, lookup knows the replies
        assert run(engine, requests, adaptive(3)) == solo(trained.plain, requests)
    assert any(map(forked, trees)) and any(len(path) == 2 for _, path, _ in seen)
    check_predictions(trained.teacher, trained.heads[kind], seen)
    assert engine.pool.free == engine.pool.pages


@pytest.mark.parametrize("settings", [{}, {"prefix_caching": False}, {"host_offload": "1Mi"}], ids=str)
@pytest.mark.parametrize("policy", [fixed(2), adaptive(3)], ids=["chain", "tree"])
def test_preempted_requests_get_the_heads_own_choices(trained, kind, settings, policy):
    engine = serve(trained, trained.folders[kind], kv_size="330Ki", max_model_len=64, **settings)
    seen = watch_predictions(engine)
    requests = unseen(4, max_tokens=50)
    assert run(engine, requests, policy) == run(trained.plain, requests)
    assert engine.stats.preemptions and engine.pool.free == engine.pool.pages
    check_predictions(trained.teacher, trained.heads[kind], seen)


def test_a_prefix_that_was_cached_in_fallback_and_offloaded_gets_the_heads_own_choices(trained, kind):
    engine = serve(trained, trained.folders[kind], kv_size="512Ki", max_model_len=128, host_offload="1Mi")
    (request,) = unseen(1, length=40)
    seen = watch_predictions(engine)
    (reply,) = run(engine, [request], adaptive(0))
    push_out(engine)
    run(engine, [ask(LOOP[:100])])
    resumed = ask(request.prompt, max_tokens=20, generated=reply.tokens[:9])  # all but its last token are cached
    assert not seen
    assert run(engine, [resumed], fixed(3))[0].tokens == reply.tokens[9:]
    assert run(engine, [request]) == [reply] and engine.stats.swapped_in == 3
    check_predictions(trained.teacher, trained.heads[kind], seen)


def test_a_running_request_falls_back_and_recovers(trained, kind):
    engine = serve(trained, trained.folders[kind])
    requests = unseen(2, max_tokens=50)
    seen = watch_predictions(engine)
    policies = iter([fixed(3)] * 3 + [fixed(0)] * 20)
    loans = []

    def switch():
        engine.set_policy(next(policies, fixed(3)))
        loans.append(len(engine.pool.reclaimable_tables))

    assert run(engine, requests, fixed(3), switch) == run(trained.plain, requests)
    assert not any(loans[3:23]) and max(len(known) for known, _, _ in seen) > 45
    check_predictions(trained.teacher, trained.heads[kind], seen)


@pytest.mark.parametrize("kind", ["medusa", "eagle"])
def test_a_probe_counts_the_first_levels_hits_in_fallback(trained, kind):
    engine = serve(trained, trained.folders[kind])
    (request,) = unseen(1, max_tokens=60)
    engine.speculator.draft.probe_timer.clock = lambda: 0  # so the first probe is the only one
    (reply,) = run(engine, [request], adaptive(0, probe=True, lookup=False))
    stats = engine.stats
    ids = trained.known.new_tensor([[*request.prompt, *reply.tokens]])
    right = next(trained.heads[kind](trained.teacher.states(ids), ids))[0, :-2].argmax(1) == ids[0, 2:]
    first = len(request.prompt) - 1 - (kind == "eagle")  # Medusa has no state from before the first output
    assert stats.trials >= 16 and not stats.drafts
    assert stats.hits == right[first : first + stats.trials].sum() > 0


def test_sampled_and_steered_requests_equal_plain(trained, kind):
    engine = serve(trained, trained.folders[kind])
    schema = json.dumps({"enum": ["$4D", "Td"]})
    steered = [
        ask("a", schema=schema),
        ask("b", 1, seed=1, top_p=0.8, frequency_penalty=1, logprobs=1, prompt_logprobs=True),
    ]
    steered += unseen(4, temperature=0.8, seed=2)
    for policy in (adaptive(4), fixed(3)):
        assert run(engine, steered, policy) == solo(trained.plain, steered)


def test_a_head_is_given_the_targets_noise(trained, kind, tmp_path):
    """With all logits equal, only the noise decides. So a head with the same noise for the same ids is always right."""
    head = copy.deepcopy(trained.heads[kind])
    target = shutil.copytree(trained.target, tmp_path / "target")
    for parameter in head.parameters():
        parameter.fill_(0.001)  # Equal rows give equal logits. A file of zeros would be refused as damaged.
    tensors = load_file(Path(trained.target, "model.safetensors"))
    save_file(tensors | {"lm_head.weight": torch.zeros(VOCAB, HIDDEN)}, target / "model.safetensors")
    engine = serve(SimpleNamespace(target=str(target)), head.save(tmp_path / "head"))
    known = tuple((token, 100) for token in range(102, 110))
    replies = run(engine, [ask("abc", 1, seed=seed, logit_bias=known) for seed in range(2)], fixed(3))
    assert acceptance(engine) == 1 and len(set(replies[0].tokens)) > 4


def test_a_head_that_overflows_changes_nothing(trained, kind, tmp_path):
    head = copy.deepcopy(trained.heads[kind])
    for parameter in head.parameters():
        parameter.mul_(1e30)
    for backend in ("cpu", "reference"):
        engine = serve(trained, head.save(tmp_path), backend=backend)
        requests = [*unseen(1, max_tokens=8), *unseen(1, max_tokens=8, temperature=1, seed=0, top_p=0.9)]
        for policy in (fixed(2), adaptive(3), adaptive(3)):
            assert run(engine, requests, policy) == run(trained.plain, requests)


@pytest.mark.parametrize(
    "family",
    [
        QWEN3_MOE,
        MISTRAL | {"sliding_window": 8},
        GEMMA3 | {"sliding_window": 8},
        full_only(GPT_OSS | {"sliding_window": 8}),
        full_only(OLMO2),
    ],
    ids=["experts", "window", "gemma3", "gpt-oss", "olmo2"],
)
def test_other_targets_give_a_head_the_states_that_transformers_has(trained, kind, tmp_path, family):
    teacher = Teacher(
        target := save_model(tmp_path, **family | {"num_hidden_layers": LAYERS, "max_position_embeddings": 64})
    )
    head = copy.copy(trained.heads[kind])
    engine = serve(SimpleNamespace(target=target), trained.folders[kind], max_model_len=64)
    head.table = teacher.model.get_input_embeddings()(torch.arange(VOCAB))  # Gemma scales them
    seen = watch_predictions(engine)
    run(engine, unseen(1, length=30, max_tokens=12), fixed(2))
    check_predictions(teacher, head, seen)


def test_a_head_reads_the_states_of_the_requests_adapter_though_the_base_model_has_cached_its_prompt(
    trained, kind, tmp_path
):
    adapter = save_adapter(tmp_path, trained.target)
    engine = serve(trained, trained.folders[kind], adapters={"tuned": adapter})
    (request,) = unseen(1, length=160, max_tokens=6)  # enough for a whole page of DFlash's KV
    run(engine, [request], fixed(2))
    seen = watch_predictions(engine)
    (reply,) = run(engine, [replace(request, model="tuned")], fixed(2))
    assert [reply.tokens] == peft_greedy(trained.target, adapter, [request.prompt], 6)
    teacher = copy.copy(trained.teacher)
    teacher.model = peft_model(trained.target, adapter)
    check_predictions(teacher, trained.heads[kind], seen)


def test_medusa_drafts_under_eviction(trained):
    settings = {"eviction": "H2O", "kv_budget": 64}
    requests = unseen(1, length=70)
    engine = serve(trained, trained.folders["medusa"], **settings)
    assert run(engine, requests, fixed(3))[0].completion_tokens == 20
    assert engine.stats.evicted_tokens and engine.stats.accepted_tokens


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"kv_dtype": "int8"}, {"quantization": "int8"}], ids=str)
def test_a_head_keeps_its_acceptance_in_narrower_types(trained, kind, settings):
    engine = serve(trained, trained.folders[kind], **settings)
    run(engine, unseen(16), fixed(3))
    assert acceptance(engine) > 100 / VOCAB

"""The whole engine on the cuda back end gives the reference back end's tokens."""

import gc
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from specfleet_api.settings import DraftChoice, KvDtype, StartupError
from specfleet_engine.kernels.cuda.transfer import DownloadBuffer
from tests.engine.kernels.cuda.support import DEVICE, ON_GPU
from tests.support.costs import assume_costs
from tests.support.engine import (
    LOOP,
    PLAIN,
    adaptive,
    ask,
    build,
    fixed,
    forked,
    join,
    oracle_greedy,
    oracle_logits,
    run,
    solo,
    stream,
    submit,
    watch_trees,
)
from tests.support.kernels import full_only, some_tokens
from tests.support.kv import pages_in_use, poison_free_pages, push_out
from tests.support.swaps import idle_swap, in_mid_reply
from tests.support.tiny_models import GEMMA3, MISTRAL, MIXTRAL, QWEN2, QWEN3_MOE, save_model, window

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("untimed")]

LENGTH = 60 if ON_GPU else 9
MIXED = [
    ask("Once upon a time", max_tokens=LENGTH),
    ask(LOOP[: 3 * LENGTH], temperature=0.7, top_p=0.9, seed=-2, max_tokens=LENGTH),
    ask("a", temperature=1.5, top_k=10, seed=3, max_tokens=LENGTH - 3),
]


def on_cuda(model, draft=None, **settings):
    usual = {"device": DEVICE.type, "backend": "cuda", "kv_size": "8Mi", "max_tokens": 64, "draft_quantization": "none"}
    return assume_costs(build(model, draft, **usual | settings))


@pytest.fixture(scope="module")
def engine(tiny, untimed):
    return on_cuda(tiny.target, tiny.draft)


@pytest.fixture(scope="module")
def reference(tiny):
    return assume_costs(build(tiny.target, tiny.draft, backend="reference", kv_size="8Mi"))


@pytest.mark.parametrize("policy", [PLAIN, fixed(3), adaptive(4)], ids=str)
def test_tokens_equal_the_reference(engine, reference, policy):
    trees = watch_trees(engine)
    assert run(engine, MIXED, policy) == solo(reference, MIXED)
    assert any(map(forked, trees)) == (policy == adaptive(4))
    assert engine.pool.free == engine.pool.pages


@pytest.mark.full
def test_a_prefix_from_the_host_tier_and_eviction_give_what_the_reference_gives(tiny):
    options = {"eviction": "H2O", "kv_budget": 64, "kv_size": "128Ki", "host_offload": "1Mi", "max_model_len": 192}
    ours = on_cuda(tiny.target, tiny.draft, **options)
    theirs = build(tiny.target, tiny.draft, backend="reference", draft_quantization="none", max_tokens=64, **options)
    request = ask("".join(map(str, range(40))), max_tokens=LENGTH)
    results = []
    for one in (ours, theirs):
        trees = watch_trees(one)
        replies = run(one, [request], fixed(2))
        push_out(one)
        results.append((replies + run(one, [request]), [tree.tokens for tree in trees]))
        assert one.stats.swapped_in == 4 and one.stats.evicted_tokens > 40
    assert results[0] == results[1]


def test_a_chain_that_the_gpu_grows_is_the_chain_that_the_host_grows(engine, reference):
    ours = watch_trees(engine)
    theirs = watch_trees(reference)
    for one in (engine, reference):
        run(one, MIXED[::2], fixed(4))
    assert [tree.tokens for tree in ours] == [tree.tokens for tree in theirs]
    assert max(tree.num_drafts for tree in ours) == 4


def test_the_target_as_its_own_draft_is_right_on_every_branch(tiny):
    """A wrong mask, parent or kept slot in the beam would show as a miss."""
    engine = on_cuda(tiny.target, tiny.target)
    trees = watch_trees(engine)
    run(engine, [ask("a", max_tokens=2 * LENGTH), MIXED[2]], adaptive(4, lookup=False))
    assert engine.stats.hits == engine.stats.trials > LENGTH
    assert any(map(forked, trees)) and engine.stats.accepted_per_position[2]


def test_a_step_reads_the_gpu_twice_at_any_depth(engine, monkeypatch):
    reads = []
    read = DownloadBuffer.__call__
    monkeypatch.setattr(DownloadBuffer, "__call__", lambda *args: reads.append(1) or read(*args))
    submit(engine, ask("a", max_tokens=100), "0")
    engine.step()
    for policy, expected in ((PLAIN, 1), (fixed(5), 2), (adaptive(3), 2)):
        engine.set_policy(policy)
        reads.clear()
        engine.step()
        assert len(reads) == expected
    engine.abort("0")


@pytest.mark.full
@pytest.mark.parametrize("kind", [KvDtype.FP8, full_only(KvDtype.INT8), full_only(KvDtype.FP4)])
def test_speculation_on_a_quantised_cache_with_an_int8_draft_equals_the_plain_reference(tiny, kind):
    engine = on_cuda(tiny.target, tiny.draft, kv_dtype=kind, draft_quantization="int8")
    requests = [ask("a", 0, 8)]
    expected = solo(build(tiny.target, backend="reference", kv_dtype=kind, kv_size="8Mi"), requests)
    assert run(engine, requests, adaptive(3)) == expected
    assert engine.stats.accepted_tokens


def test_a_request_that_outgrows_the_drafts_context_finishes_without_it(tiny, reference, tmp_path):
    engine = on_cuda(tiny.target, save_model(tmp_path, max_position_embeddings=8))
    requests = [ask("x" * length, max_tokens=6) for length in (4, 7)]
    assert run(engine, requests, fixed(8)) == solo(reference, requests)
    assert engine.stats.accepted_tokens


@pytest.mark.parametrize("family", [full_only(MIXTRAL), QWEN3_MOE], ids=lambda family: family["model_type"])
def test_a_mixture_of_experts_gives_the_references_tokens(tmp_path, family):
    model = save_model(tmp_path, **family)
    requests = [ask("Once", max_tokens=LENGTH - 3), MIXED[2]]
    engine = on_cuda(model, model, draft_quantization="int8")
    assert run(engine, requests, fixed(2)) == solo(build(model, backend="reference", kv_size="8Mi"), requests)
    assert engine.stats.accepted_tokens > LENGTH / 2


@pytest.mark.parametrize("family", [{}, full_only(QWEN3_MOE)], ids=["dense", "experts"])
@pytest.mark.full
def test_two_ranks_give_the_references_tokens(tmp_path, family):
    """On GPUs over NCCL, and under the interpreter over gloo."""
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = save_model(tmp_path, **family)
    requests = [ask("Once", max_tokens=LENGTH + 1)]
    if not family:
        requests.append(ask("a", 0.7, top_p=0.9, seed=5, max_tokens=LENGTH))
    engine = on_cuda(model, model, tensor_parallel=2)
    trees = watch_trees(engine)
    assert run(engine, requests, adaptive(3)) == solo(build(model, backend="reference", kv_size="8Mi"), requests)
    assert engine.stats.hits == engine.stats.trials > LENGTH / 2 and any(map(forked, trees))


@pytest.mark.full
def test_two_ranks_swap_their_draft_in_mid_reply(tiny, reference):
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    engine = on_cuda(tiny.target, tiny.useless_draft, tensor_parallel=2)
    first = DraftChoice(tiny.useless_draft, quantization="none")
    perfect = DraftChoice(tiny.target, quantization="none")
    requests = [ask("Once", max_tokens=LENGTH + 3)]
    with idle_swap(engine, first) as swap:
        replies = run(engine, requests, fixed(2), in_mid_reply(swap, [perfect, first, perfect]))
    assert replies == solo(reference, requests) and engine.stats.accepted_tokens > LENGTH / 2


@pytest.mark.parametrize(
    ("family", "ranks"),
    [(MISTRAL | {"sliding_window": 2}, 1), full_only(QWEN2 | window(5), 2)],
    ids=["mistral", "qwen2"],
)
def test_windows_and_biases_give_the_tokens_of_transformers(tmp_path, family, ranks):
    """The model drafts for itself, so a draft whose masks slid wrongly would show as a miss."""
    if ON_GPU and torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    model = save_model(tmp_path, **family)
    prompt = list(range(40, 47))
    engine = on_cuda(model, model, tensor_parallel=ranks)
    (reply,) = run(engine, [ask(tuple(prompt), max_tokens=LENGTH - 3)], fixed(4))
    assert reply.tokens == oracle_greedy(model, prompt, LENGTH - 3)
    assert engine.stats.hits == engine.stats.trials and engine.stats.accepted_per_position[2]


@pytest.mark.parametrize(
    "settings",
    [{}, {"kv_dtype": "int8", "full_precision_layers": "2", "host_offload_dtype": "fp4"}],
    ids=["plain", "quantised"],
)
@pytest.mark.full
def test_windows_give_back_their_pages_and_the_rest_come_back_from_the_host_tier(tmp_path, settings):
    """Free pages hold NaN. The draft is a little wrong, so that accepted nodes are moved in every group's pages."""
    family = GEMMA3 | {"sliding_window": 5, "tie_word_embeddings": False}
    target = save_model(tmp_path / "target", **family)
    draft = save_model(tmp_path / "draft", noise=0.02, **family)
    options = {"kv_size": "512Ki", "host_offload": "1Mi", "max_model_len": 200, "max_tokens": 32} | settings
    request = ask(tuple(some_tokens(44)), max_tokens=LENGTH)
    results = []
    for backend, device in (("cuda", DEVICE.type), ("reference", "cpu")):
        engine = poison_free_pages(on_cuda(target, draft, backend=backend, device=device, **options))
        moves = []
        move = engine.runner._kernels.move
        engine.runner._kernels.move = lambda *call, moves=moves, move=move: moves.append(call) or move(*call)
        replies = run(engine, [request], adaptive(2, lookup=False))
        push_out(engine)
        results.append(replies + run(engine, [ask(request.prompt, max_tokens=2)], PLAIN))
        assert engine.stats.swapped_in == engine.stats.kv_groups + 1 > 2 and moves and not pages_in_use(engine)
    assert results[0] == results[1]
    assert settings or results[0][0].tokens == oracle_greedy(target, request.prompt, LENGTH)


def test_a_head_size_that_the_kernels_lack_is_refused(tmp_path):
    with pytest.raises(StartupError, match="head size is 24"):
        on_cuda(save_model(tmp_path, head_dim=24))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_on_a_cramped_engine_equals_solo_runs(tiny, reference, seed):
    rng = random.Random(seed)
    policies = [PLAIN, fixed(1), fixed(16), adaptive(), adaptive(0, probe=True)]
    cramped = on_cuda(tiny.target, tiny.draft, max_model_len=160, kv_size="96Ki", max_tokens=(16, 40, 700)[seed])
    requests = [
        ask(LOOP[: rng.randint(1, 100)], rng.choice([0, 1]), rng.randint(1, 60), seed=index) for index in range(40)
    ]
    replies = run(cramped, requests, between_steps=lambda: cramped.set_policy(rng.choice(policies)))
    assert replies == solo(reference, requests)
    assert cramped.stats.preemptions and cramped.pool.free == cramped.pool.pages


@pytest.mark.gpu
@pytest.mark.parametrize("policy", [PLAIN, adaptive()], ids=str)
def test_a_greedy_token_in_bfloat16_is_the_best_in_float32_but_for_rounding(tmp_path, policy):
    """The margin is the rounding error of transformers itself in bfloat16, which two logits may each have."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = save_model(tmp_path, head_dim=128, initializer_range=0.04, **sizes)
    engine = on_cuda(model, model, dtype="bfloat16", draft_quantization="int8", max_tokens=256, kv_size="64Mi")
    prompts = [some_tokens(length, seed=length) for length in (3, 70, 600, 1100)]
    replies = run(engine, [ask(tuple(prompt), max_tokens=LENGTH) for prompt in prompts], policy)
    rounded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(DEVICE)
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = [*prompt, *reply.tokens[:-1]]
        exact = oracle_logits(model, tokens)[-LENGTH:]
        with torch.no_grad():
            error = (rounded(torch.tensor([tokens], device=DEVICE)).logits[0, -LENGTH:].cpu() - exact).abs().max()
        assert (exact.amax(1) - exact[range(LENGTH), reply.tokens]).max() <= 2 * error < exact.std()
    assert bool(engine.stats.accepted_tokens) == (policy != PLAIN)


@pytest.mark.gpu
def test_steps_allocate_nothing_and_capture_nothing_whatever_k(tiny, monkeypatch):
    """So a GPU that has no memory left cannot fail a step."""
    engine = on_cuda(tiny.target, tiny.draft, dtype="bfloat16", draft_quantization="int8", max_tokens=8192)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    monkeypatch.setattr("triton.runtime.jit.JITFunction._do_compile", None)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    for policy in (PLAIN, fixed(1), fixed(16), adaptive()):
        run(engine, [*MIXED * 8, ask("x" * 1900)], policy)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert engine.stats.accepted_tokens


@pytest.mark.gpu
def test_a_gpu_gets_the_cuda_back_end_and_a_pool_that_leaves_room_for_passes(tmp_path, caplog):
    caplog.set_level("INFO")
    model = save_model(tmp_path, vocab_size=100_000, head_dim=128, num_hidden_layers=8)
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    allowed = max(3 << 30, torch.cuda.mem_get_info()[1] // 16)  # the least memory fraction is 0.05
    engine = build(model, device="auto", memory_fraction=allowed / torch.cuda.mem_get_info()[1])
    assert "on the cuda (" in caplog.text
    run(engine, [ask("x" * 1900)] * 3)
    assert 0.7 * allowed < torch.cuda.memory_reserved() - before <= allowed


@pytest.mark.full
def test_a_draft_that_is_loaded_in_mid_reply_drafts_and_disturbs_no_page(tiny, reference):
    engine = on_cuda(tiny.target, tiny.useless_draft)
    steps = iter(range(1000))
    start = engine.draft_loader.read(engine.draft_loader.open(DraftChoice(tiny.target, quantization="none")))

    def swap():
        if next(steps) == 1:
            engine.set_draft(start())

    assert run(engine, MIXED, fixed(3), swap) == solo(reference, MIXED)
    assert engine.stats.accepted_tokens > LENGTH


def test_a_schema_penalties_and_logprobs_give_what_the_reference_gives(engine, reference, llguidance):
    compare_logits_processing(engine, reference, schema='{"enum": ["one", "other"]}')


@pytest.mark.gpu
def test_penalties_and_logprobs_give_what_the_reference_gives(engine, reference):
    """The same without the schema, for a GPU host that has no llguidance."""
    compare_logits_processing(engine, reference)


def compare_logits_processing(engine, reference, **constraints):
    constrained = {"top_p": 0.9, "seed": 1, **constraints}
    scored = {"frequency_penalty": 2, "logprobs": 1, "prompt_logprobs": True}
    requests = [ask("a", 1, LENGTH, **constrained), ask("Once", max_tokens=LENGTH, **scored)]
    ours = stream(engine, requests, adaptive(3))
    theirs = stream(reference, requests, PLAIN)
    assert list(map(join, ours)) == list(map(join, theirs))
    values = [
        [one.value for each in side[1] for one in each.prompt_logprobs + each.logprobs] for side in (ours, theirs)
    ]
    assert values[0] == pytest.approx(values[1], abs=1e-2)

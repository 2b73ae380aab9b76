"""What the families and LoRA add to the cuda back end, against transformers."""

from dataclasses import replace

import pytest
import torch

from specfleet_api.settings import KvDtype
from specfleet_engine.loader.peft_adapter import AdapterWeights
from tests.engine.kernels.cuda.support import DEVICE, ON_GPU, cuda_rig
from tests.support.costs import assume_costs
from tests.support.engine import LOOP, PLAIN, adaptive, ask, build, fixed, oracle_greedy, oracle_logits, run, solo
from tests.support.kernels import Rig, error, full_only, some_tokens
from tests.support.kv import poison_free_pages
from tests.support.low_rank import merged_logits, random_adapter
from tests.support.tiny_models import GEMMA3, GPT_OSS, OLMO2, PHI3, SMOLLM3, save_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("untimed")]

SHORT_WINDOW = {"sliding_window": 3}
FAMILIES = {
    "gemma 3": GEMMA3 | SHORT_WINDOW,
    "gpt-oss": GPT_OSS | SHORT_WINDOW | {"num_local_experts": 3},
    "phi-3": PHI3 | {"hidden_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1},
    "phi-4-mini": PHI3 | {"partial_rotary_factor": 0.75},
    "qwen3 with heads of 48": {"model_type": "qwen3", "head_dim": 48},
    "smollm3": SMOLLM3,
    "olmo 2": OLMO2,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tmp_path, family):
    model = save_model(tmp_path, **FAMILIES[family], initializer_range=0.125)
    rig = cuda_rig(model)
    tokens = some_tokens(8)
    logits = torch.cat([rig.logits(rig.line(tokens[:7])), rig.logits(rig.line(tokens[7:], 7))])
    assert error(logits.cpu(), oracle_logits(model, tokens)) < 1e-5


@pytest.mark.parametrize("kind", [KvDtype.FP4, full_only(KvDtype.INT8), full_only(KvDtype.FP8)])
def test_a_head_size_that_is_no_power_of_two_is_quantised_as_the_reference_does(tmp_path, kind):
    model = save_model(tmp_path, **FAMILIES["phi-3"] | {"hidden_size": 192, "num_hidden_layers": 1})
    rigs = [cuda_rig(model, kind=kind), Rig(model, "reference", kind=kind)]
    logits, expected = (rig.logits(rig.line(some_tokens(4))).cpu() for rig in rigs)
    assert error(logits, expected) < 1e-4


@pytest.mark.parametrize("family", [{}, full_only(FAMILIES["gemma 3"]), full_only(FAMILIES["phi-3"])], ids=str)
def test_each_sequence_of_a_batch_gets_its_own_adapter(tmp_path, family):
    model = save_model(tmp_path, **family, initializer_range=0.125)
    adapters = [{}, random_adapter(model, 19), random_adapter(model, 3, ("v_proj", "up_proj"), seed=1)]
    rig = cuda_rig(model, lora_slots=2)
    for slot in (1, 2):
        rig.model.lora.load(slot, adapters[slot])
    tokens = some_tokens(3)
    last_only = {"sampling_metadata": rig.line(tokens[-1:]).sampling_metadata}
    expected = [merged_logits(model, adapter, tokens)[-1] for adapter in adapters]
    for first, second in ((2, 1), (0, 0)):
        logits = rig.logits(
            rig.line(tokens)._replace(adapter=first, **last_only),
            rig.line(tokens, pages=rig.other_pages)._replace(adapter=second, **last_only),
        )
        assert error(logits.cpu(), torch.stack([expected[first], expected[second]])) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize(("family", "ranks"), [("gemma 3", 1), ("phi-3", 1), ("gpt-oss", 2), ("olmo 2", 2)])
def test_speculation_gives_the_tokens_of_transformers(tmp_path, family, ranks):
    if ON_GPU and torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    model = save_model(tmp_path, **FAMILIES[family])
    settings = {"kv_size": "8Mi", "max_tokens": 64, "draft_quantization": "none", "tensor_parallel": ranks}
    engine = assume_costs(build(model, model, device=DEVICE.type, backend="cuda", **settings))
    prompt = list(range(40, 47))
    (reply,) = run(engine, [ask(tuple(prompt), max_tokens=6)], fixed(3))
    assert reply.tokens == oracle_greedy(model, prompt, 6)
    assert engine.stats.hits == engine.stats.trials > 0


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_trees_in_a_batch_give_the_tokens_of_transformers_while_windows_free_their_pages(tmp_path, family):
    """Free pages hold NaN. The model drafts for itself, so a fault in the draft's pass would show as a miss."""
    model = save_model(tmp_path, **FAMILIES[family])
    settings = {"kv_size": "8Mi", "max_tokens": 64, "max_model_len": 256, "draft_quantization": "none"}
    engine = poison_free_pages(assume_costs(build(model, model, device=DEVICE.type, backend="cuda", **settings)))
    prompts = [some_tokens(length, seed=length) for length in (5, 40, 150)]
    replies = run(engine, [ask(tuple(prompt)) for prompt in prompts], adaptive(4, lookup=False))
    assert [reply.tokens for reply in replies] == [oracle_greedy(model, prompt, 40) for prompt in prompts]
    assert engine.stats.hits == engine.stats.trials > 0


@pytest.mark.gpu
def test_adapters_take_turns_in_the_slots_of_captured_graphs(tiny):
    settings = {"kv_size": "8Mi", "max_tokens": 64, "adapter_slots": 2, "max_adapter_rank": 24}
    ours = build(tiny.target, tiny.draft, device=DEVICE.type, backend="cuda", **settings)
    reference = build(tiny.target, backend="reference", **settings)
    for rank in (3, 16, 19):
        for engine in (ours, reference):
            engine.adapters.offer(
                str(rank), AdapterWeights(f"{rank:064}", random_adapter(tiny.target, rank, seed=rank))
            )
    requests = [replace(ask(prompt), model=name) for prompt in ("Once", LOOP) for name in ("", "3", "16", "19")]
    expected = solo(reference, requests)
    assert len(set(expected)) == len(requests)
    assume_costs(ours)
    for policy in (PLAIN, fixed(3), adaptive(4)):
        assert run(ours, requests, policy) == expected

"""LoRA's slots and kernels, against transformers with each adapter merged into the weights."""

import pytest
import torch

from specfleet_api.settings import StartupError
from specfleet_engine.models.lora import LoraMatrices, lora_bytes
from tests.support.kernels import BACKENDS, BUILDS, Rig, error, some_tokens
from tests.support.low_rank import merged_logits, random_adapter
from tests.support.tiny_models import GEMMA3, GPT_OSS, OLMO2, PHI3, save_model

FAMILIES = {"llama": {}, "gemma 3": GEMMA3, "gpt-oss": GPT_OSS, "phi-3": PHI3, "olmo 2": OLMO2}
QUERIES = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, tmp_path_factory):
    """A model, an adapter for each slot, and for each slot some tokens and their logits."""
    model = save_model(tmp_path_factory.mktemp("lora"), **FAMILIES[request.param], initializer_range=0.125)
    adapters = [{}, random_adapter(model, 19), random_adapter(model, 3, ("v_proj", "up_proj"), seed=1)]
    prompts = [some_tokens(30, seed=slot) for slot in range(3)]
    return model, adapters, prompts, list(map(merged_logits, [model] * 3, adapters, prompts))


def loaded(model, adapters, backend, dtype=torch.float32):
    rig = Rig(model, backend, dtype, lora_slots=2)
    rig.model.lora.load(2, adapters[1])  # which must leave no trace
    for slot in (1, 2):
        rig.model.lora.check(adapters[slot])
        rig.model.lora.load(slot, adapters[slot])
    return rig


def scoring_last(seq_slice, rows):
    return seq_slice._replace(sampling_metadata=seq_slice.sampling_metadata[:rows])


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_sequence_of_a_batch_gets_its_own_adapter(case, backend):
    model, adapters, prompts, expected = case
    rig = loaded(model, adapters, backend)
    for first, second in ((1, 2), (0, 1), (0, 0)):
        logits = rig.logits(
            scoring_last(rig.line(prompts[first])._replace(adapter=first), 2),
            scoring_last(rig.line(prompts[second], pages=rig.other_pages)._replace(adapter=second), 5),
        )
        assert error(logits, torch.cat([expected[first][-2:], expected[second][-5:]])) < 1e-5
    assert error(rig.logits(rig.line(prompts[2])), expected[2]) > 0.05


@pytest.mark.parametrize("variant", BUILDS)
def test_on_a_cpu_a_neighbours_adapter_changes_no_bit(case, variant):
    model, adapters, prompts, _ = case
    rig = loaded(model, adapters, variant, torch.bfloat16)
    neighbour = rig.line(prompts[2], pages=rig.other_pages)._replace(adapter=2)
    without_slots = Rig(model, variant, torch.bfloat16)
    base = without_slots.logits(without_slots.line(prompts[0]))
    assert torch.equal(rig.logits(rig.line(prompts[0]), neighbour)[:30], base)
    adapted = rig.line(prompts[1])._replace(adapter=1)
    assert torch.equal(rig.logits(adapted, neighbour)[:30], rig.logits(adapted))


def test_the_planned_memory_is_what_the_slots_take(case):
    rig = Rig(case[0], "reference", lora_slots=2)
    loras = [lora for layer in rig.model.lora.layers for lora in layer if lora]
    assert lora_bytes(rig.model.config, torch.float32, 2, 24) == sum(lora.a.nbytes + lora.b.nbytes for lora in loras)


@pytest.mark.parametrize(
    ("module", "a", "b", "message"),
    [
        ("lm_head", torch.ones(2, 64), torch.ones(258, 2), "changes lm_head, which is none of"),
        (QUERIES, torch.ones(2, 32), torch.ones(64, 2), "trained for another model"),
        (QUERIES, torch.ones(2, 64), torch.ones(64, 3), "trained for another model"),
        (QUERIES, torch.ones(25, 64), torch.ones(64, 25), "rank 25 .* the limit is 24"),
        (QUERIES, torch.ones(2, 64), torch.full((64, 2), 1e6), "not finite in torch.float16"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny, module, a, b, message):
    with pytest.raises(StartupError, match=message):
        Rig(tiny.target, "reference", torch.float16, lora_slots=1).model.lora.check({module: LoraMatrices(a, b)})

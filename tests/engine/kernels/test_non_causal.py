"""A block of tokens may attend to later slots, however many tiles it takes."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.kernels import BACKENDS, Rig, error, some_tokens


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [5, 63])
def test_a_block_attends_to_its_context_and_to_all_of_itself(tiny, backend, size):
    context_len = 21
    tokens = some_tokens(context_len + size)
    rig = Rig(tiny.target, backend)
    whole = rig.line(tokens)._replace(context_len=context_len, masks=[(1 << size) - 1] * size)
    visible = torch.ones(len(tokens), len(tokens)).tril()
    visible[context_len:] = 1
    model = AutoModelForCausalLM.from_pretrained(tiny.target, dtype=torch.float32)
    expected = model(torch.tensor([tokens]), attention_mask=visible.log()[None, None]).logits[0]
    assert error(rig.logits(whole), expected) < 1e-4

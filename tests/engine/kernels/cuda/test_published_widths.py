"""Each family in bfloat16, with the heads and the hidden size of a published model, against transformers in float32.

Tiles, splits and shared memory depend on those sizes, so a tiny model reaches few of the kernels' variants.
"""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine.kernels.cuda.support import DEVICE, cuda_rig
from tests.support.fp8 import LAYOUTS, fp8_checkpoint
from tests.support.kernels import path_to, random_tree, some_tokens
from tests.support.low_rank import random_adapter
from tests.support.mxfp4 import mxfp4_checkpoint
from tests.support.tiny_models import GEMMA3, OLMO2, PHI3, SMOLLM3, save_model

pytestmark = pytest.mark.gpu

PROMPT_TOKENS = 400


def widths(hidden, heads, kv_heads, **others):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return sizes | {"intermediate_size": 2048, "initializer_range": hidden**-0.5} | others


MODELS = {
    "gemma-3-4b": GEMMA3 | widths(2560, 8, 4, head_dim=256, query_pre_attn_scalar=256, sliding_window=128),
    "phi-3-mini": PHI3 | widths(3072, 32, 32, sliding_window=255),
    "phi-4-mini": PHI3 | widths(3072, 24, 8, partial_rotary_factor=0.75),
    "smollm3-3b": SMOLLM3 | widths(2048, 16, 4),
    "olmo-2-1b": OLMO2 | widths(2048, 16, 16),
}


def check_logits(rig, plain, adapter=None):
    """Runs a prompt, one token and trees of two sizes. The margin is transformers' own rounding error in bfloat16.

    It compares quantiles of the rows' errors, since rounding tips a router for a few tokens.
    """
    oracle = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32).to(DEVICE).requires_grad_(False)
    for name, (a, b) in (adapter or {}).items():
        oracle.get_submodule(name).weight += (b @ a).to(DEVICE)
    *prompt, root = tokens = some_tokens(PROMPT_TOKENS + 1)
    trees = [random_tree(root, nodes) for nodes in (0, 6, 30)]
    slices = [rig.line(prompt), *(rig.fork(tree, PROMPT_TOKENS) for tree in trees)]
    ours = [rig.logits(each._replace(adapter=int(bool(adapter)))) for each in slices]

    def oracle_logits():
        def of(tokens):
            return oracle(torch.tensor([tokens], device=DEVICE)).logits[0].float()

        def of_node(tree, node):
            return of(tokens + [tree.tokens[step] for step in path_to(tree, node)[1:]])[-1]

        return [of(prompt), *(torch.stack([of_node(tree, node) for node in range(len(tree.tokens))]) for tree in trees)]

    def errors(logits, expected):
        return (logits - expected).norm(dim=1) / expected.norm(dim=1)

    exact = oracle_logits()
    for parameter in oracle.parameters():  # and not the buffers, which hold RoPE's frequencies
        parameter.data = parameter.data.bfloat16()
    margin = 1.5 * errors(oracle_logits()[0], exact[0]).quantile(0.9)
    assert margin < 0.1
    for logits, expected in zip(ours, exact, strict=True):
        assert errors(logits, expected).quantile(0.8 if oracle.config.model_type == "gpt_oss" else 1) < margin


@pytest.mark.parametrize("name", MODELS)
def test_a_family(tmp_path, name):
    model = save_model(tmp_path, **MODELS[name])
    check_logits(cuda_rig(model, dtype=torch.bfloat16), model)


@pytest.mark.parametrize("name", ["gemma-3-4b", "smollm3-3b"])
def test_an_adapter(tmp_path, name):
    model = save_model(tmp_path, **MODELS[name])
    adapter = {module: each._replace(b=each.b / 5) for module, each in random_adapter(model, 19).items()}
    rig = cuda_rig(model, dtype=torch.bfloat16, lora_slots=2)
    rig.model.lora.load(1, adapter)
    check_logits(rig, model, adapter)
    check_logits(rig, model)


def test_gpt_oss_in_mxfp4(tmp_path):
    shape = widths(2880, 64, 8, head_dim=64, intermediate_size=960, sliding_window=128, swiglu_limit=7.0)
    packed, plain = mxfp4_checkpoint(tmp_path, halvings=3, **shape)
    check_logits(cuda_rig(packed, dtype=torch.bfloat16), plain)


@pytest.mark.parametrize("layout", ["qwen", "nvidia"])
def test_qwen3_in_fp8(tmp_path, layout):
    packed, plain = fp8_checkpoint(tmp_path, LAYOUTS[layout], model_type="qwen3", **widths(2560, 32, 8, head_dim=128))
    check_logits(cuda_rig(packed, dtype=torch.bfloat16), plain)

"""Pairs of a target and a draft for vLLM, and the spec that serves one."""

from dataclasses import dataclass

from tests.support.deployment import on_cpu


@dataclass(frozen=True)
class Pair:
    target: str
    draft: str
    kv_size: str
    cores: int
    """What a pod needs to be quick. On tiny tensors, threads only wait for each other."""


SMOLLM2 = Pair("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", kv_size="1Gi", cores=2)
MAX_MODEL_LEN = 256


def generate(folder):
    """Writes a deep target whose first layer decides nearly all, and that layer alone as its draft.

    So the draft is both cheap and right under greedy decoding. The target's choices are close, and under sampling the
    draft is seldom right.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.support.tiny_models import save_model, save_tokenizer

    target = save_model(folder / "target", hidden_size=128, num_hidden_layers=24)  # vLLM's heads are 32 wide or more.
    model = AutoModelForCausalLM.from_pretrained(target)
    with torch.no_grad():
        for layer in model.model.layers[1:]:
            layer.self_attn.o_proj.weight *= 0.005
            layer.mlp.down_proj.weight *= 0.005
        # Greedy replies are then letters. Other bytes may be no UTF-8, which each runtime shows in its own way.
        for token, index in AutoTokenizer.from_pretrained(target).get_vocab().items():
            if not (token.isascii() and token.isalpha()):
                model.lm_head.weight[index] = 0
    model.save_pretrained(target)
    model.model.layers = model.model.layers[:1]
    model.config.num_hidden_layers = 1
    model.save_pretrained(folder / "draft")
    save_tokenizer(folder / "draft")
    return Pair(target, str(folder / "draft"), kv_size="64Mi", cores=1)


def on_vllm(target, draft=None, *, kv_size="64Mi", **spec):
    """A spec for vLLM pods that serve these models in float32, and compile nothing."""
    base = on_cpu(target, draft, runtime="vLLM", vllm={"args": ["--enforce-eager"]}, kvCache={"size": kv_size})
    base["target"]["maxModelLen"] = MAX_MODEL_LEN
    return base | {"resources": {"requests": {"cpu": "1"}}} | spec

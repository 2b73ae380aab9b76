"""Model shapes and resources for the tests of `specfleet plan`."""

from specfleet_api.resource import Spec
from specfleet_operator.runtimes.specfleet import engine_settings

_LLAMA = {"model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256, "max_position_embeddings": 131072}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "1b": _LLAMA | dict(zip(_SIZES, (2048, 8192, 16, 32, 8), strict=True)),
    "8b": _LLAMA | dict(zip(_SIZES, (4096, 14336, 32, 32, 8), strict=True)),
    "70b": _LLAMA | dict(zip(_SIZES, (8192, 28672, 80, 64, 8), strict=True)),
}
SHAPES["8x7b"] = SHAPES["8b"] | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
SHAPES["odd"] = SHAPES["1b"] | {"vocab_size": 32000, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}


def resource(spec, name="chat"):
    """Wraps a spec in a SpeculativeDeployment."""
    return {
        "apiVersion": "specfleet.dev/v1alpha1",
        "kind": "SpeculativeDeployment",
        "metadata": {"name": name},
        "spec": spec,
    }


def llama(target="8b", draft="1b", pool=None, ranks=1, nodes=1, **more):
    """A spec whose models are names in `SHAPES`."""
    spec = {"target": {"model": target, "maxModelLen": 8192, "tensorParallel": ranks, "nodes": nodes}}
    spec["draft"] = {"model": draft, "pool": pool} if draft else None
    return spec | more


def settings_of(spec):
    """The engine settings that the operator would give this spec's pods."""
    spec = Spec.model_validate(spec)
    return engine_settings(spec, spec.draft)

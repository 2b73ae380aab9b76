"""Maps the `model_type` of a config.json to its model family.

To add a family, write a file in `families/` and list it here.
"""

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.interface import Kernels, ProcessGroup
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.families.base import Family
from specfleet_engine.models.families.gemma3 import GEMMA3, GEMMA3_TEXT
from specfleet_engine.models.families.gpt_oss import GPT_OSS
from specfleet_engine.models.families.llama import LLAMA
from specfleet_engine.models.families.mistral import MISTRAL
from specfleet_engine.models.families.mixtral import MIXTRAL
from specfleet_engine.models.families.olmo2 import OLMO2
from specfleet_engine.models.families.phi3 import PHI3
from specfleet_engine.models.families.qwen2 import QWEN2
from specfleet_engine.models.families.qwen3 import QWEN3
from specfleet_engine.models.families.qwen3_moe import QWEN3_MOE
from specfleet_engine.models.families.smollm3 import SMOLLM3
from specfleet_engine.models.llama import Llama

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (GEMMA3, GEMMA3_TEXT, GPT_OSS, LLAMA, MISTRAL, MIXTRAL, OLMO2, PHI3, QWEN2, QWEN3, QWEN3_MOE, SMOLLM3)
}


def load_model(
    config: ModelConfig,
    weights: Weights,
    kernels: Kernels,
    *,
    int8: bool = False,
    process_group: ProcessGroup | None = None,
) -> Llama:
    """Reads one rank's weights with the loader of the model's family, into that family's class."""
    family = FAMILIES[config.family]
    return family.model_class(
        config, weights, kernels, int8=int8, process_group=process_group, loader_class=family.loader_class
    )


def check_dtype(config: ModelConfig, dtype: torch.dtype) -> None:
    """Refuses a dtype in which the model's family cannot run."""
    dtypes = FAMILIES[config.family].dtypes
    if dtype not in dtypes:
        refused, *allowed = (str(each).removeprefix("torch.") for each in (dtype, *dtypes))
        raise StartupError(
            f"the activations of a {config.family} model overflow {refused}; use {' or '.join(allowed)} as the dtype"
        )

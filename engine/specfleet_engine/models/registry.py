"""Maps the `model_type` of a config.json to its model family.

To add a family, write a file in `families/` and list it here.
"""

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

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (GEMMA3, GEMMA3_TEXT, GPT_OSS, LLAMA, MISTRAL, MIXTRAL, OLMO2, PHI3, QWEN2, QWEN3, QWEN3_MOE, SMOLLM3)
}

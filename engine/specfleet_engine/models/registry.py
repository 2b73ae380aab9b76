"""Maps the `model_type` of a config.json to its model family.

To add a family, write a file in `families/` and list it here.
"""

from specfleet_engine.models.families.base import Family
from specfleet_engine.models.families.llama import LLAMA
from specfleet_engine.models.families.mistral import MISTRAL
from specfleet_engine.models.families.mixtral import MIXTRAL
from specfleet_engine.models.families.qwen2 import QWEN2
from specfleet_engine.models.families.qwen3 import QWEN3
from specfleet_engine.models.families.qwen3_moe import QWEN3_MOE

FAMILIES: dict[str, Family] = {
    family.model_type: family for family in (LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE)
}

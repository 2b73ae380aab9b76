"""The entries of `/v1/models`."""

from collections.abc import Sequence

from specfleet_api.generation import ModelInfo
from specfleet_gateway.openai.choices import Json


def model_cards(model: ModelInfo, aliases: Sequence[str], created: int) -> dict[str, Json]:
    """Returns a card for each name that a request may give. `root` and `parent` mean what they do in vLLM."""
    common = {
        "object": "model",
        "created": created,
        "owned_by": "specfleet",
        "max_model_len": model.max_model_len or None,
    }
    cards: dict[str, Json] = {}
    for name in (model.name, *model.others):
        cards[name] = {"id": name, "root": name, "parent": None}
    for name in aliases:
        cards.setdefault(name, {"id": name, "root": model.name, "parent": None})
    for name in model.adapters:
        cards.setdefault(name, {"id": name, "root": name, "parent": model.name})
    return {name: card | common for name, card in cards.items()}

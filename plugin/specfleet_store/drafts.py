"""Learned drafts in a store. A lineage is the versions that descend from one base draft."""

import re
from pathlib import Path

from specfleet_store.store import Store

DRAFTS = "drafts"
CARD = "learning.json"
"""A learned draft's figures. It is written last, so a folder that has it is whole."""
LEARNED_NAME = re.compile(r"([0-9a-f]{16})/v([1-9][0-9]{0,6})")


def learned_name(lineage: str, version: int) -> str:
    """The folder of a version under `DRAFTS`. It is empty for version 0, the base draft."""
    return f"{lineage}/v{version}" if version else ""


def download_draft(store: Store, folder: str, destination: Path) -> None:
    """Copies the learned draft in a folder of the store, or at its root, to an existing local folder.

    An engine reads the copy, so that a store that hangs or is emptied later cannot harm it.
    """
    prefix = f"{folder}/" if folder else ""
    names = [entry.key.removeprefix(prefix) for entry in store.entries(folder)]
    if CARD not in names:
        raise FileNotFoundError(f"the store has no learned draft at {folder or 'that place'}")
    for name in names:
        if re.fullmatch(r"\w[-.\w]*\.(json|safetensors|jinja|model|txt)", name):
            store.download(prefix + name, destination / name)


def download_learned(store: Store, name: str, destination: Path) -> None:
    """`download_draft` for a `learned_name`."""
    if not LEARNED_NAME.fullmatch(name):
        raise FileNotFoundError(f"{name!r:.80} is not the name of a learned draft")
    download_draft(store, f"{DRAFTS}/{name}", destination)

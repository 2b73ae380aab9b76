"""Where a round writes: the learned draft in its folder, and until then a checkpoint in `<folder>.partial`."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from specfleet_api.settings import StartupError
from specfleet_engine.learning.card import Card
from specfleet_engine.learning.model import Tensors
from specfleet_store.drafts import CARD
from specfleet_store.store import S3_SCHEME, open_store

log = logging.getLogger(__name__)

_CHECKPOINT = "checkpoint.safetensors"
_PUBLISHING = "publishing.txt"
"""Names the files that a round has begun to copy into the folder, so that the next may replace them."""


@dataclass(frozen=True)
class Progress:
    """What a checkpoint holds beside the trainer's state. It has no token of any sample."""

    identity: str
    """A hash of the draft, the dataset and the format, which a round must share in order to resume."""
    keys: list[str]
    """The files of samples that the dataset came from."""
    accepted_before: list[float]
    done_steps: int = 0
    training_s: float = 0


class Output:
    def __init__(self, location: str, scratch: Path) -> None:
        """`location` is a folder or an `s3://` URL, and `scratch` a local folder for files on their way."""
        if not location.startswith(S3_SCHEME):
            self._location = str(Path(location).expanduser().resolve())
        elif "/" in location.removeprefix(S3_SCHEME).strip("/"):
            self._location = location.rstrip("/")
        else:
            raise StartupError(f"--out {location} is a whole bucket; name a folder in it")
        self._partial_location = f"{self._location}.partial"
        self._folder = open_store(self._location)
        self._partial = open_store(self._partial_location)
        self._local_checkpoint = scratch / _CHECKPOINT

    def finished_card(self) -> Card | None:
        try:
            return Card.from_json(self._folder.read(CARD), self._location)
        except FileNotFoundError:
            return None

    def claim(self) -> None:
        """Checks that the folder is free and that its store can be written. It removes what a killed round left."""
        try:
            ours = tuple(self._partial.read(_PUBLISHING).decode(errors="replace").split())
        except FileNotFoundError:
            ours = ()
        keys = [entry.key for entry in self._folder.entries() if entry.key]  # S3's console marks a folder with no key.
        if CARD in keys:
            raise StartupError(f"{self._location} holds a learned draft already; name another --out, or add --reuse")
        if not all(key.startswith(ours) for key in keys):
            raise StartupError(f"{self._location} holds files already; name a new or an empty folder as --out")
        self._folder.delete(keys)
        self._partial.write(_PUBLISHING, b"")

    def read_progress(self) -> Progress | None:
        """Fetches the checkpoint, if there is a sound one. `read_state` then returns its tensors."""
        try:
            self._partial.download(_CHECKPOINT, self._local_checkpoint)
            with safe_open(self._local_checkpoint, "pt") as file:
                return Progress(**json.loads(file.metadata()["progress"]))
        except FileNotFoundError:
            return None
        except (SafetensorError, ValueError, LookupError, TypeError):
            log.warning("The checkpoint in %s cannot be read, so training starts afresh.", self._partial_location)
            return None

    def read_state(self) -> Tensors:
        with safe_open(self._local_checkpoint, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  # It is no dict.
        self._local_checkpoint.unlink()
        return tensors

    def write_checkpoint(self, progress: Progress, state: Tensors) -> None:
        """A failure is only logged, since the round may well finish without a checkpoint."""
        try:
            save_file(state, self._local_checkpoint, {"progress": json.dumps(asdict(progress))})
            self._partial.upload(self._local_checkpoint, _CHECKPOINT)
        except (OSError, SafetensorError) as error:
            log.warning("Cannot write a checkpoint to %s: %s", self._partial_location, error)
        finally:
            self._local_checkpoint.unlink(missing_ok=True)

    def publish(self, checkpoint: Path, card: Card) -> None:
        """Copies the files of a local folder, and writes the card last."""
        self.claim()  # Another round may have written here meanwhile.
        names = sorted(path.name for path in checkpoint.iterdir())
        self._partial.write(_PUBLISHING, "\n".join([*names, CARD]).encode())
        for name in names:
            self._folder.upload(checkpoint / name, name)
        self._folder.write(CARD, card.to_json())
        self.remove_partial()

    def release(self) -> None:
        """Leaves no partial folder behind if it holds nothing to resume from, as after a refused draft."""
        with suppress(OSError):
            if not any(entry.size_bytes for entry in self._partial.entries()):
                self.remove_partial()

    def remove_partial(self) -> None:
        keys = (entry.key for entry in self._partial.entries())
        self._partial.delete(key for key in keys if key.startswith((_CHECKPOINT, _PUBLISHING)))
        if not self._partial_location.startswith(S3_SCHEME):
            with suppress(OSError):
                Path(self._partial_location).rmdir()

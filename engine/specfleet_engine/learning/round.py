"""One round of learning: choose the data, score the draft, tune it, score it again, and write it."""

import errno
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import torch
from safetensors import SafetensorError

from specfleet_api.settings import Device, DraftQuantization, EngineSettings, StartupError, TransientStartupError
from specfleet_engine.learning.card import Card
from specfleet_engine.learning.dataset import Dataset, select
from specfleet_engine.learning.examples import reply_tokens
from specfleet_engine.learning.model import Draft, open_trainable
from specfleet_engine.learning.output import Output, Progress
from specfleet_engine.learning.scoring import margin, score
from specfleet_engine.learning.trainer import Trainer, epochs_for
from specfleet_engine.loader.backend_selection import choose_device
from specfleet_engine.loader.source import ModelSource
from specfleet_store.drafts import CARD, DRAFTS, download_draft
from specfleet_store.samples import SampleFile, sample_files
from specfleet_store.store import S3_SCHEME, open_store

log = logging.getLogger(__name__)

_LOG_EVERY_S = 10
_CHECKPOINT_EVERY_S = 60
_CHECKPOINT_SHARE = 0.03
"""The most of the round's time that checkpoints may take, where the store is slow."""
_LASTING_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)


@dataclass(frozen=True)
class RoundSettings:
    """The arguments of `specfleet learn`, whose help explains them."""

    store: str
    draft: str
    out: str
    max_tokens: int
    draft_revision: str | None = None
    draft_quantization: DraftQuantization = DraftQuantization.AUTO
    device: Device = Device.AUTO
    reuse: bool = False


class Stopped(Exception):
    """The round was asked to stop, and has written a checkpoint."""


def learn(
    settings: RoundSettings,
    should_stop: Callable[[], bool] = lambda: False,
    clock: Callable[[], float] = time.monotonic,
) -> Card:
    """Runs or resumes a round, and returns the card of the new draft. `should_stop` is asked between steps."""
    with _startup_errors(), TemporaryDirectory(prefix="specfleet-learn-") as scratch:
        output = Output(settings.out, Path(scratch))
        card = output.finished_card() if settings.reuse else None
        if card:
            log.info("%s holds a finished draft, so nothing is trained.", settings.out)
            output.remove_partial()
            return card
        output.claim()
        try:
            return _Round(settings, output, Path(scratch), should_stop, clock).run()
        finally:
            output.release()


class _Round:
    def __init__(
        self,
        settings: RoundSettings,
        output: Output,
        scratch: Path,
        should_stop: Callable[[], bool],
        clock: Callable[[], float],
    ) -> None:
        self._settings = settings
        self._output = output
        self._scratch = scratch
        self._should_stop = should_stop
        self._clock = clock
        self._device = choose_device(EngineSettings(settings.draft, device=settings.device))
        self._store = open_store(settings.store)
        self._source = _open_draft(settings, scratch)

    def run(self) -> Card:
        files = sample_files(self._store)
        draft = Draft(self._source, self._device, self._settings.draft_quantization)
        dataset, progress = self._resume(draft, files) or self._start(draft, files)
        tokens = [reply_tokens(reply) for reply in dataset.held_out]
        acceptance_before = sum(progress.accepted_before) / sum(tokens)
        log.info("Acceptance before training is %.3f (quantization: %s).", acceptance_before, draft.quantization)
        trainer = Trainer(draft, dataset.training, acceptance=acceptance_before, epochs=epochs_for(dataset.training))
        progress = self._train(trainer, progress)
        del trainer  # Scoring needs the memory of Adam's moments.
        accepted_after = score(draft, dataset.held_out)
        card = Card(
            trained_tokens=reply_tokens(dataset.training),
            held_out_tokens=sum(tokens),
            acceptance_before=round(acceptance_before, 4),
            acceptance_after=round(sum(accepted_after) / sum(tokens), 4),
            margin=round(margin(progress.accepted_before, accepted_after, tokens), 4),
            target=dataset.target,
            parent=self._settings.draft,
            quantization=draft.quantization.value,
            newest_sample_at=dataset.newest_sample_at,
            old_tokens=dataset.old_tokens,
            held_out_replies=len(tokens),
            held_out_by_prompt=dataset.held_out_by_prompt,
            steps=progress.done_steps,
            training_s=round(progress.training_s, 1),
            **asdict(dataset.skipped),
        )
        checkpoint = Path(mkdtemp(dir=self._scratch))
        draft.save(checkpoint)
        self._output.publish(checkpoint, card)
        return card

    def _start(self, draft: Draft, files: Sequence[SampleFile]) -> tuple[Dataset, Progress]:
        dataset = self._select(files)
        _describe(dataset)
        return dataset, Progress(_identity(draft, dataset), dataset.keys, score(draft, dataset.held_out))

    def _resume(self, draft: Draft, files: Sequence[SampleFile]) -> tuple[Dataset, Progress] | None:
        """Selects again from the files that the checkpoint names, since it holds no copy of a sample."""
        progress = self._output.read_progress()
        if not progress:
            return None
        keys = set(progress.keys)
        try:
            dataset = self._select([file for file in files if file.key in keys])
        except StartupError:  # Too few of them are left.
            dataset = None
        if not dataset or _identity(draft, dataset) != progress.identity:
            log.info("The checkpoint is of another draft, other settings or expired samples. Training starts afresh.")
            return None
        log.info("Resuming after step %d.", progress.done_steps)
        _describe(dataset)
        return dataset, progress

    def _select(self, files: Sequence[SampleFile]) -> Dataset:
        card_path = self._source.folder / CARD
        return select(
            self._store,
            files,
            pieces=self._source.tokenizer.vocabulary,
            vocabulary=self._source.full_config.vocabulary,
            max_tokens=self._settings.max_tokens,
            parent=Card.from_json(card_path.read_bytes(), self._settings.draft) if card_path.exists() else None,
        )

    def _train(self, trainer: Trainer, progress: Progress) -> Progress:
        if progress.done_steps:
            trainer.restore(self._output.read_state(), progress.done_steps)
        started_at = self._clock() - progress.training_s
        checkpoint_at = self._clock() + _CHECKPOINT_EVERY_S
        log_at = 0.0
        while trainer.done_steps < trainer.steps:
            loss = trainer.step()
            stopping = self._should_stop()
            now = self._clock()
            progress = replace(progress, done_steps=trainer.done_steps, training_s=now - started_at)
            if now >= log_at or trainer.done_steps == trainer.steps:
                left_s = progress.training_s * (trainer.steps / trainer.done_steps - 1)
                log.info(
                    "Step %d of %d: loss %.3f, about %.0f s left.", trainer.done_steps, trainer.steps, loss, left_s
                )
                log_at = now + _LOG_EVERY_S
            if stopping or now >= checkpoint_at:
                self._output.write_checkpoint(progress, trainer.state())
                checkpoint_at = now + max(_CHECKPOINT_EVERY_S, (self._clock() - now) / _CHECKPOINT_SHARE)
            if stopping:
                raise Stopped(f"stopped after step {trainer.done_steps} of {trainer.steps}; the same command resumes")
        return progress


def _open_draft(settings: RoundSettings, scratch: Path) -> ModelSource:
    """A learned draft is user data, so it is copied to `scratch`, and not into the model cache."""
    if not settings.draft.startswith(S3_SCHEME) or settings.draft_revision:
        return open_trainable(settings.draft, settings.draft_revision)
    folder = mkdtemp(dir=scratch)
    try:
        download_draft(open_store(settings.draft), "", Path(folder))
    except OSError as error:
        if not settings.draft.startswith(f"{settings.store.rstrip('/')}/{DRAFTS}/"):
            return open_trainable(settings.draft, None)
        if isinstance(error, FileNotFoundError):
            raise StartupError(f"{settings.draft} holds no learned draft") from error
        raise
    return open_trainable(folder, None)


def _identity(draft: Draft, dataset: Dataset) -> str:
    return f"{draft.fingerprint}-{draft.quantization}-{dataset.digest}"


def _describe(dataset: Dataset) -> None:
    log.info(
        "Training on %d reply tokens of %.200s, of which %d are old, and holding out %d replies; %s.",
        reply_tokens(dataset.training),
        dataset.target,
        dataset.old_tokens,
        len(dataset.held_out),
        dataset.skipped,
    )
    if not dataset.held_out_by_prompt:
        log.info("The samples have few distinct prompts, so a held-out reply's prompt may also be trained on.")


@contextmanager
def _startup_errors() -> Iterator[None]:
    """Sorts failures of memory and storage into the lasting and the passing."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(
            "training ran out of memory; it needs about 30 bytes for each weight of the draft"
        ) from error
    except (OSError, SafetensorError) as error:
        is_lasting = isinstance(error, OSError) and error.errno in _LASTING_ERRORS
        raise (StartupError if is_lasting else TransientStartupError)(f"cannot read or write: {error}") from error

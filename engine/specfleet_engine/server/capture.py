"""Samples a server's finished replies into a store, and reports that on `/metrics`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import Metric
from prometheus_client.registry import Collector

from specfleet_api import metrics as names
from specfleet_api.generation import FinishReason, Request
from specfleet_api.settings import CaptureSettings
from specfleet_engine.sampling.top_tokens import TopTokens
from specfleet_engine.server.metrics import engine_counter, engine_gauge
from specfleet_store.recorder import Recorder
from specfleet_store.samples import Origin, Sample

if TYPE_CHECKING:  # these import torch, and a server opens its ports first
    from specfleet_engine.core.engine import Engine
    from specfleet_engine.scheduling.sequence import Sequence


class Capture(Collector):
    """Chooses the replies to keep, and hands them to a `Recorder`. It runs on the event loop, and never waits."""

    def __init__(self, settings: CaptureSettings, model: str, served_name: str | None = None) -> None:
        """Samples name the `model`, since other weights may take over its served name."""
        self._settings = settings
        self._model = model
        self._model_name = served_name or model
        self._recorder: Recorder | None = None
        self._has_head = False
        self._cheap_top_k = False

    def start(self, engine: Engine) -> None:
        """With a trained head as the draft nothing is captured, but earlier samples still expire."""
        settings = self._settings
        assert settings.capture
        tokenizer = engine.tokenizer
        self._has_head = engine.verifier.hidden_states is not None
        self._cheap_top_k = engine.verifier.cheap_top_k
        self._recorder = Recorder(
            settings.capture,
            Origin.of(self._model, tokenizer.size, lambda token: tokenizer.vocabulary.get(token, "")),
            ratio=settings.capture_ratio,
            retention_s=settings.retention_s,
            max_bytes=settings.max_bytes,
        )
        self._recorder.start()

    def select(self, request: Request, sequence: Sequence) -> bool:
        """Whether to capture a sequence that is about to be scheduled. If so, it may keep the target's top tokens."""
        assert self._recorder
        # An adapter's replies are not the target's, and every adapter shares the one draft.
        if self._has_head or request.adapter or request.cache_salt or not request.store or not self._recorder.draw():
            return False
        if self._cheap_top_k and sequence.greedy and not sequence.logits_processor:
            sequence.top_tokens = TopTokens(first=sequence.output_tokens)
        return True

    def add(self, request: Request, sequence: Sequence) -> None:
        """Captures a selected sequence that has finished, with the tokens that it resumed from."""
        assert self._recorder
        if _goes_on_elsewhere(request, sequence):
            return
        reply = sequence.tokens[sequence.prompt_tokens :]
        top_ids, top_logprobs = sequence.top_tokens.rows(len(reply)) if sequence.top_tokens else (None, None)
        sample = Sample(
            prompt=sequence.tokens[: sequence.prompt_tokens],
            reply=reply,
            temperature=sequence.sampling.temperature,
            top_ids=top_ids,
            top_logprobs=top_logprobs,
            seed=None if sequence.greedy else sequence.seed,
            choice=sequence.sampling.choice,
            top_p=sequence.sampling.top_p,
            top_k=sequence.sampling.top_k,
        )
        self._recorder.add(sample)

    def close(self) -> None:
        """Gives the store a few seconds to take the last samples. It blocks, so it belongs on another thread."""
        if self._recorder:
            self._recorder.close()

    def collect(self) -> Iterator[Metric]:
        recorder = self._recorder
        if recorder is None:
            return
        reason = "" if self._has_head else recorder.error
        state = "head" if self._has_head else "failing" if reason else "on"
        yield engine_gauge(self._model_name, names.CAPTURE, "The state of capture.", 1, state=state, reason=reason)
        for name, text, tokens in (
            (names.CAPTURED_TOKENS, "Reply tokens that have been written as samples.", recorder.captured_tokens),
            (names.CAPTURE_LOST_TOKENS, "Reply tokens that were sampled and then lost.", recorder.lost_tokens),
        ):
            yield engine_counter(self._model_name, name, text, tokens)


def _goes_on_elsewhere(request: Request, sequence: Sequence) -> bool:
    """Whether a reply that was moved here has only run out of this engine's context, so that its gateway resumes it."""
    cut_short = sequence.output_tokens < (request.sampling.max_tokens or 0)
    return bool(request.generated) and sequence.finish_reason == FinishReason.LENGTH and cut_short

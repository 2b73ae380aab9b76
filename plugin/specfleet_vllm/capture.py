"""Samples finished replies in the API server's process, so that no step waits for it.

The middleware sees a request's body, and vLLM's `generate` its tokens. A context variable joins the two, and is false
unless the middleware has cleared the request. `compatibility.py` lists the names of vLLM's that this file uses.
"""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from specfleet_store.recorder import Recorder
from specfleet_store.samples import Origin, Sample
from specfleet_vllm import compatibility
from specfleet_vllm.capture_rules import may_capture
from specfleet_vllm.capture_settings import CaptureSettings

_METHODS_WITHOUT_HEAD = ("draft_model", "ngram", "ngram_gpu", "suffix", "custom_class")
_WHOLE_REPLIES = ("stop", "length")
_REASON_LIMIT = 300

_is_sampled: ContextVar[bool] = ContextVar("is_sampled", default=False)

_Outputs = AsyncGenerator[Any, None]
"""The `RequestOutput`s of one prompt."""


class Capture:
    """Passes the replies of sampled requests to a `Recorder`. `target` is the model as the command line names it."""

    def __init__(self, settings: CaptureSettings, target: str, vllm_package: Path) -> None:
        self._settings = settings
        self._target = target
        self._obstacle = compatibility.first_change(vllm_package, compatibility.CAPTURE_RELIANCES)
        """Why nothing can be captured from this vLLM, if that is so."""
        self._has_head = False
        self._recorder: Recorder | None = None

    @property
    def labels(self) -> dict[str, str]:
        """Those of `specfleet_capture_info`."""
        if self._has_head:
            return {"state": "head", "reason": ""}
        reason = self._obstacle or (self._recorder.error if self._recorder else "")
        return {"state": "failing" if reason else "on", "reason": reason[:_REASON_LIMIT]}

    @property
    def captured_tokens(self) -> int:
        return self._recorder.captured_tokens if self._recorder else 0

    @property
    def lost_tokens(self) -> int:
        return self._recorder.lost_tokens if self._recorder else 0

    def start(self, vllm_app: Any) -> None:
        """Starts to watch the app's engine. If nothing can be captured, the store is still kept within its limits."""
        origin = Origin(self._target, pieces={})
        if not self._obstacle:
            try:
                origin = self._attach(vllm_app.state.engine_client)
            except Exception as error:  # Whatever has changed, the server must serve.
                self._obstacle = f"vLLM's engine cannot be watched: {error}"
        settings = self._settings
        self._recorder = Recorder(
            settings.location,
            origin,
            ratio=settings.ratio,
            retention_s=settings.retention_s,
            max_bytes=settings.max_bytes,
        )
        self._recorder.start()
        if self._obstacle or self._has_head:
            print(f"specfleet: nothing is captured: {self._obstacle or 'the draft is a trained head'}", flush=True)

    def close(self) -> None:
        """Writes the samples that still wait."""
        if self._recorder:
            self._recorder.close()

    @contextmanager
    def request(self, path: str, body: bytes) -> Iterator[None]:
        """Decides whether to capture the replies that vLLM generates within it."""
        is_drawn = not (self._obstacle or self._has_head) and self._recorder is not None and self._recorder.draw()
        token = _is_sampled.set(is_drawn and may_capture(path, body))
        try:
            yield
        finally:
            _is_sampled.reset(token)

    def _attach(self, engine: Any) -> Origin:
        """Wraps the `generate` of vLLM's `AsyncLLM`, which every route calls. Pooling goes through `encode`."""
        speculation = engine.vllm_config.speculative_config
        self._has_head = speculation is not None and speculation.method not in _METHODS_WITHOUT_HEAD
        tokenizer = engine.get_tokenizer()
        origin = Origin.of(self._target, tokenizer.vocab_size, lambda id_: tokenizer.convert_ids_to_tokens([id_])[0])
        stock_generate = engine.generate

        def generate(prompt: Any, sampling_params: Any, *positional: Any, **keywords: Any) -> _Outputs:
            outputs: _Outputs = stock_generate(prompt, sampling_params, *positional, **keywords)
            is_text = isinstance(prompt, dict) and prompt.get("type") == "token"  # not media, not embeddings
            if _is_sampled.get() and is_text and keywords.get("lora_request") is None:
                return self._watched(outputs, sampling_params)
            return outputs

        engine.generate = generate
        return origin

    async def _watched(self, outputs: _Outputs, sampling_params: Any) -> _Outputs:
        replies: defaultdict[int, list[int]] = defaultdict(list)
        async with aclosing(outputs):  # Closing it is what aborts the request of a client that has left.
            async for output in outputs:
                try:
                    self._follow(output, sampling_params, replies)
                except Exception as error:  # Its message might quote tokens.
                    self._obstacle = f"vLLM's replies cannot be read: {type(error).__name__}"
                yield output

    def _follow(self, output: Any, sampling_params: Any, replies: defaultdict[int, list[int]]) -> None:
        """Adds an output's tokens to `replies`, which is by choice, and records each reply that it finishes."""
        assert self._recorder
        is_delta = sampling_params.output_kind.name == "DELTA"
        for choice in output.outputs:
            if is_delta or choice.finish_reason:
                replies[choice.index].extend(map(int, choice.token_ids))
            if choice.finish_reason in _WHOLE_REPLIES and replies[choice.index]:
                prompt = list(map(int, output.prompt_token_ids))
                self._recorder.add(Sample(prompt, replies.pop(choice.index), float(sampling_params.temperature)))

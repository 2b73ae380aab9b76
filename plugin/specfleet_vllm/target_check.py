"""Scores vLLM's model as it starts, and withholds service while the score is above the policy's limit.

`compatibility.py` lists the names of vLLM's that this file uses.
"""

import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specfleet_store.bits_per_byte import WORST, TokenizedText, Window, withheld_message
from specfleet_vllm import compatibility
from specfleet_vllm.step import CHECK_REQUEST_PREFIX


class Unscorable(Exception):
    """The model gives no log probabilities of a text. The message says why."""


class TargetCheck:
    """Decides when the server may begin to serve. Once it has, no limit stops it."""

    def __init__(self, limit: float, score: Callable[[Any], Awaitable[float]]) -> None:
        """`score` is given vLLM's engine, and may raise `Unscorable`. A `limit` of 0 is none."""
        self.bits_per_byte: float | None = None
        self.is_done = False
        """Whether the model has been scored, or is known to have no score."""
        self.passed = False
        self._limit = limit
        self._score = score

    @property
    def withheld(self) -> bool:
        return self.is_done and not self.passed

    @property
    def obstacle(self) -> str | None:
        """Why the server takes no request, if that is so."""
        if self.passed:
            return None
        if self.bits_per_byte is None:
            return "the model is being checked"
        return withheld_message(self.bits_per_byte, self._limit)

    async def run(self, vllm_app: Any) -> None:
        try:
            self.bits_per_byte = await self._score(vllm_app.state.engine_client)
        except Unscorable as error:
            _log(f"the target has no score: {error}")
        except Exception as error:
            self.bits_per_byte = WORST
            _log(f"the target has the worst score, since it failed on the built-in text: {error!r}")
        else:
            _log(f"the target scores {self.bits_per_byte:.3f} bits per byte")
        self.is_done = True
        self.set_limit(self._limit)
        if self.obstacle:
            _log(self.obstacle)

    def set_limit(self, limit: float) -> None:
        self._limit = limit
        if self.is_done and (self.bits_per_byte is None or not limit or self.bits_per_byte <= limit):
            self.passed = True


async def score_engine(engine: Any, vllm_package: Path) -> float:
    """Returns the score of the model in vLLM's `AsyncLLM`, which must have no other request meanwhile."""
    from vllm.exceptions import VLLMClientError

    change = compatibility.first_change(vllm_package, compatibility.SCORING_RELIANCES)
    if change:
        raise Unscorable(change)
    config = engine.model_config
    if "generate" not in await engine.get_supported_tasks() or config.is_encoder_decoder:
        raise Unscorable("the model does not continue a text")
    if config.logprobs_mode.endswith("logits"):
        raise Unscorable(f"--logprobs-mode={config.logprobs_mode} gives no probabilities")
    if config.skip_tokenizer_init:
        raise Unscorable("there is no tokenizer")
    tokenizer = engine.get_tokenizer()
    text = TokenizedText(
        encode=lambda passage, special: list(tokenizer.encode(passage, add_special_tokens=special)),
        decode=lambda tokens: tokenizer.decode(tokens, skip_special_tokens=True),
    )
    windows = text.windows(config.max_model_len)
    if windows is None:
        raise Unscorable("--max-model-len is too short")
    if any(max(window.tokens) >= config.get_vocab_size() for window in windows):
        return WORST  # The tokenizer is another model's.
    try:
        with _uncounted(engine):
            # One at a time, since the queue may have a limit, and logits for a prompt take memory that is not planned.
            nats = sum([await _loss(engine, window) for window in windows])
    except (VLLMClientError, ValueError) as error:
        raise Unscorable(f"vLLM refuses to score a prompt: {error}") from error
    await engine.reset_prefix_cache()
    return text.score(nats)


async def _loss(engine: Any, window: Window) -> float:
    """Returns the negative log probability of the window's scored tokens, in nats."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    # The salt keeps requests from the blocks that a KV connector has copied out of the prefix cache.
    prompt = {"type": "token", "prompt_token_ids": window.tokens, "cache_salt": secrets.token_hex()}
    outputs = [each async for each in engine.generate(prompt, sampling, CHECK_REQUEST_PREFIX + secrets.token_hex(8))]
    logprobs = outputs[-1].prompt_logprobs
    scored = range(window.first_scored, len(window.tokens))
    return -sum(float(logprobs[position][window.tokens[position]].logprob) for position in scored)


@contextmanager
def _uncounted(engine: Any) -> Iterator[None]:
    """Keeps the steps within it out of vLLM's metrics."""
    loggers = engine.logger_manager
    if loggers is None:
        yield
        return
    loggers.record = lambda *_, **__: None
    try:
        yield
    finally:
        del loggers.record


def _log(line: str) -> None:
    print(f"specfleet: {line}", flush=True)

"""Loads LoRA adapters into a running vLLM. `compatibility.py` lists the names of vLLM's that this file uses.

vLLM's own route for this would open a pickle, takes no revision, and changes the weights under running requests. So
each version of an adapter gets a folder, a number and a name of its own in the engine. The engine takes two adapters
of one name for the same, and keys its prefix cache by the name and the folder.
"""

import asyncio
import contextlib
import itertools
import shutil
import weakref
from argparse import Namespace
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import safe_open
from vllm.lora.request import LoRARequest

from specfleet_store.weights.url import is_url
from specfleet_vllm.adapters import Choice
from specfleet_vllm.checkpoints import Checkpoint
from specfleet_vllm.failures import StartupError
from specfleet_vllm.remote import fetch_in_thread

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_VERSION_MARK = "@"
"""Comes between an adapter's name and its number. No name of ours holds it."""
_FIRST_NUMBER = 1_000_000
"""Far above the numbers that vLLM gives to its warm-up adapters, and to those of its own route."""
_LINGER_S = 60
"""How long a version stays after its last request, whose abort may still be on its way to the engine."""


class _Version(LoRARequest, weakref=True):  # type: ignore[misc, call-arg]
    """Every request that uses it holds it, so it is freed when the last of them has ended."""


class VllmLoader:
    """Implements `Loader`."""

    def __init__(self, folder: Path, args: Namespace) -> None:
        """`folder` is for the adapters' files, which the engine's processes must be able to read."""
        self._folder = folder
        self._args = args
        self._numbers = itertools.count(_FIRST_NUMBER)

    def attach(self, vllm_app: Any) -> None:
        """Has replies and `/v1/models` show each adapter under its name alone."""
        self._engine = vllm_app.state.engine_client
        self._models = vllm_app.state.openai_serving_models
        stock_name = self._models.model_name
        stock_list = self._models.show_available_models

        def model_name(lora_request: Any = None) -> str:
            name: str = stock_name(lora_request)
            return name.rpartition(_VERSION_MARK)[0] if isinstance(lora_request, _Version) else name

        async def show_available_models() -> Any:
            listing = await stock_list()
            names = {each.lora_name: name for name, each in self._models.lora_requests.items()}
            for card in listing.data:
                if card.id in names:
                    card.id = names[card.id]
                    card.root = card.id
            return listing

        self._models.model_name = model_name
        self._models.show_available_models = show_available_models

    async def load(self, choice: Choice) -> Any:
        if self._models.is_base_model(choice.name):
            raise StartupError(f"{choice.name} names the base model; give the adapter another name")
        number = next(self._numbers)
        folder = self._folder / str(number)
        version = _Version(f"{choice.name}{_VERSION_MARK}{number}", number, str(folder))
        removal = weakref.finalize(version, self._remove_soon, asyncio.get_running_loop(), number, folder)
        removal.atexit = False
        cached = await fetch_in_thread(choice.model, choice.revision) if is_url(choice.model) else None
        await asyncio.to_thread(self._fetch, choice, version, cached)
        await asyncio.to_thread(_check_weights, choice, folder, self._engine.model_config.get_hidden_size())
        if not await self._engine.add_lora(version):
            raise StartupError(f"vLLM has not loaded adapter {choice.model!r}")
        return version

    def offer(self, name: str, adapter: Any) -> None:
        if adapter is None:
            self._models.lora_requests.pop(name, None)
        else:
            self._models.lora_requests[name] = adapter

    def _fetch(self, choice: Choice, version: _Version, cached: Path | None) -> None:
        """Puts the two files into the version's folder, where they cannot change. vLLM may read them at any step.

        `cached` is the folder of an adapter that has come from a URL.
        """
        folder = Path(version.lora_path)
        source = cached or Path(choice.model)
        is_local = source.is_absolute() or source.is_dir()
        if is_local and choice.revision:
            raise StartupError(f"{choice.model} is a folder, so it has no revision; leave the revision out")
        if is_local and not source.is_dir():
            raise StartupError(f"{choice.model} is not a folder; name the one that holds {_CONFIG}, or a hub id")
        checkpoint = Checkpoint.of(choice.model, choice.revision, self._args)
        files = [path.name for path in source.iterdir()] if is_local else checkpoint.files()
        if _CONFIG not in files:
            raise StartupError(f"{choice.model} has no {_CONFIG}, so it is no PEFT adapter")
        if _WEIGHTS not in files:
            raise StartupError(
                f"{choice.model} has no {_WEIGHTS}. A pickle can run code and is never loaded; convert it"
            )
        folder.mkdir()
        commit = choice.revision
        for name in (_CONFIG, _WEIGHTS):
            if is_local:
                shutil.copyfile(source / name, folder / name)
            else:
                path = Path(
                    huggingface_hub.hf_hub_download(choice.model, name, revision=commit, token=checkpoint.token)
                )
                commit = path.parent.name
                (folder / name).symlink_to(path)

    def _remove_soon(self, loop: asyncio.AbstractEventLoop, number: int, folder: Path) -> None:
        """The garbage collector calls this, on any thread."""
        if not loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._remove(number, folder), loop)

    async def _remove(self, number: int, folder: Path) -> None:
        await asyncio.sleep(_LINGER_S)
        with contextlib.suppress(Exception):  # The engine has died, which the probes report.
            await self._engine.remove_lora(number)
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


def _check_weights(choice: Choice, folder: Path, hidden_size: int) -> None:
    """vLLM would serve NaNs, and pads the matrices of a smaller model's adapter with zeros."""
    query_inputs = set()
    with safe_open(folder / _WEIGHTS, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_tensor(name)
            if not tensor.float().isfinite().all():
                raise StartupError(f"{name:.200} in {choice.model} has values that are NaN or infinite")
            if name.endswith(".q_proj.lora_A.weight"):
                query_inputs.add(tensor.shape[-1])
    if query_inputs and hidden_size not in query_inputs:  # An image encoder's may have other sizes.
        raise StartupError(
            f"{choice.model} was trained for a model with a hidden size of {min(query_inputs)}, not {hidden_size}"
        )

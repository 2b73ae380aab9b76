"""Fetches the models that are named by `s3://` or `oci://` URLs, so that vLLM sees only folders.

vLLM's own loader for buckets checks no digest, keeps no copy, and would use the node's identity.
"""

import asyncio
from argparse import Namespace
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from specfleet_store.weights.download import Download
from specfleet_store.weights.errors import FetchError, Outage
from specfleet_store.weights.url import is_url
from specfleet_vllm.failures import StartupError, TryAgain


def fetch_models(args: Namespace, speculation: dict[str, Any] | None) -> dict[str, Any] | None:
    """Puts a folder in the place of the target's URL, and returns the speculative config with one for the draft's.

    The draft comes first, so that a mistake in its URL shows before the long download.
    """
    if speculation and is_url(speculation.get("model") or ""):
        speculation = speculation | {"model": str(_run(_download(speculation["model"], speculation.get("revision"))))}
    if is_url(args.model):
        args.model = str(_run(_download(args.model, args.revision)))
        args.model_tag = args.model
    return speculation


async def fetch_in_thread(url: str, revision: str | None) -> Path:
    """Returns the folder of a model. If the caller is cancelled, the download stops and leaves no part file."""
    download = _download(url, revision)
    try:
        return await asyncio.to_thread(_run, download)
    except asyncio.CancelledError:
        download.abandon()
        raise


def _download(url: str, revision: str | None) -> Download:
    return Download(url, Path(constants.HF_HUB_CACHE), revision, say=lambda text: print("specfleet:", text, flush=True))


def _run(download: Download) -> Path:
    try:
        return download.run()
    except FetchError as error:
        raise (TryAgain if isinstance(error, Outage) else StartupError)(str(error)) from None

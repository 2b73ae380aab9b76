"""Fetches a model that is named by an `s3://` or `oci://` URL."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specfleet_api.settings import StartupError, TransientStartupError
from specfleet_api.util.exit_hooks import on_abrupt_exit
from specfleet_engine.checkpoint.hub_cache import cache_folder
from specfleet_store.weights.errors import FetchError, Outage

log = logging.getLogger(__name__)


def fetch_url(url: str, revision: str | None, *, weights: bool) -> Path:
    """Returns the model's folder in the cache. Without `weights`, it may lack the safetensors."""
    from specfleet_store.weights.download import Download  # it imports requests, which `make gpu-check` does without

    download = Download(url, cache_folder(), revision, say=log.info)
    with _startup_errors(), on_abrupt_exit(download.abandon):
        return download.run(weights=weights)


def weight_file_sizes(url: str) -> dict[str, int]:
    """Returns the size of each safetensors file that the store lists, by its name."""
    from specfleet_store.weights.download import Download

    with _startup_errors():
        return Download(url, cache_folder()).weight_file_sizes()


@contextmanager
def _startup_errors() -> Iterator[None]:
    try:
        yield
    except FetchError as error:
        raise (TransientStartupError if isinstance(error, Outage) else StartupError)(str(error)) from error

"""Follows the config file as it changes."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge

from specfleet_api import metrics
from specfleet_api.endpoint_config import ConfigError, EndpointConfig, config_digest, parse_config
from specfleet_api.settings import StartupError

log = logging.getLogger(__name__)

_POLL_S = 0.5


class ConfigFile:
    """Applies each good version of the file. It raises `StartupError` if the first is not good."""

    def __init__(self, path: Path, apply: Callable[[EndpointConfig], None], registry: CollectorRegistry) -> None:
        """`apply` may raise `ConfigError` too, before it changes anything."""
        self._path = path
        self._apply = apply
        self._info = Gauge(metrics.ENDPOINT_CONFIG, "The config in force.", ["digest"], registry=registry)
        self._refused = Gauge(metrics.ENDPOINT_CONFIG_REFUSED, "Whether the file is refused.", registry=registry)
        try:
            self._data: bytes | None = path.read_bytes()
            self._use(self._data, parse_config(self._data))
        except (OSError, ConfigError) as error:
            raise StartupError(f"cannot use the config {path}: {_problem(error)}") from None

    async def run(self) -> None:
        """Runs until it is cancelled. It polls, since a kubelet swaps a link above the file."""
        previous = self._data
        while True:
            await asyncio.sleep(_POLL_S)
            data = self._read()
            # A file that is being written in place may be valid and lack its end, so it must be the same twice.
            if data != self._data and data == previous:
                await self._reload(data)
            previous = data

    async def _reload(self, data: bytes | None) -> None:
        self._data = data
        try:
            if data is None:
                raise ConfigError("it cannot be read")
            self._use(data, await asyncio.to_thread(parse_config, data))
            log.info("applied a new config")
        except ConfigError as error:
            self._refused.set(1)
            log.warning("keeping the last good config, and not %s: %s", self._path, error)

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except OSError:
            return None

    def _use(self, data: bytes, config: EndpointConfig) -> None:
        self._apply(config)
        self._refused.set(0)
        self._info.clear()
        self._info.labels(config_digest(data)).set(1)


def _problem(error: Exception) -> str:
    return (error.strerror if isinstance(error, OSError) else None) or str(error)

"""Fetches the Kubernetes programs from conda-forge, once for each user."""

import asyncio
import fcntl
import hashlib
import platform
import shutil
from collections.abc import Callable
from pathlib import Path

from specfleet_cli.cluster.layout import ClusterError, user_cache

CHANNEL = "conda-forge"
PACKAGES = ("kubernetes-server 1.34.*", "kubernetes-client 1.34.*", "etcd >=3.4,<4", "kubernetes-helm >=3.14,<5")


def fetch_tools(say: Callable[[str], None]) -> Path:
    """Returns the folder that holds the programs. Needs the network only the first time."""
    cache = user_cache() / "specfleet"
    key = hashlib.sha256(repr((PACKAGES, platform.machine())).encode()).hexdigest()[:12]
    prefix = cache / f"kubernetes-{key}"
    complete = prefix / ".complete"
    if not complete.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "kubernetes.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                asyncio.run(_install(prefix, cache / "conda", say))
                complete.touch()
    return prefix / "bin"


async def _install(prefix: Path, downloads: Path, say: Callable[[str], None]) -> None:
    import rattler

    say(f"Looking up etcd, Kubernetes and Helm on {CHANNEL}")
    try:
        gateway = rattler.Gateway(cache_dir=downloads / "repodata", show_progress=True)
        records = await rattler.solve([CHANNEL], PACKAGES, gateway, virtual_packages=rattler.VirtualPackage.detect())
        say(f"Downloading {sum(record.size or 0 for record in records) / 1e6:.0f} MB into {prefix.parent}")
        await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=True)
    except Exception as error:  # rattler's errors share no narrower base
        raise ClusterError(f"cannot fetch Kubernetes from {CHANNEL}; check the network and proxy: {error}") from error

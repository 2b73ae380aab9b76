"""Fetches Kubernetes and Prometheus from conda-forge, once for each user."""

import asyncio
import fcntl
import hashlib
import platform
import shutil
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from specfleet_cli.cluster.paths import ClusterError
from specfleet_cli.third_party.cache import user_cache

CHANNEL = "conda-forge"
PACKAGES = ("kubernetes-server 1.34.*", "kubernetes-client 1.34.*", "etcd >=3.4,<4", "kubernetes-helm >=3.14,<5")
PROMETHEUS_PACKAGES = ("prometheus >=2.34,<4",)


def fetch_tools(say: Callable[[str], None]) -> Path:
    """Returns the folder that holds the programs. Needs the network only the first time."""
    return _from_conda("kubernetes", PACKAGES, "etcd, Kubernetes and Helm", say)


def fetch_prometheus(say: Callable[[str], None]) -> Path:
    """Returns the Prometheus program. Debian's build would not do: it has no Kubernetes discovery."""
    return _from_conda("prometheus", PROMETHEUS_PACKAGES, "Prometheus", say) / "prometheus"


def cached(name: str, version: object, fill: Callable[[Path], None]) -> Path:
    """Returns a folder of the user's cache, which `fill` makes if no call has completed it before.

    Each `version` has a folder of its own. Of several processes that ask at once, one fills it and the others wait.
    """
    cache = user_cache() / "specfleet"
    key = hashlib.sha256(repr((version, platform.machine())).encode()).hexdigest()[:12]
    prefix = cache / f"{name}-{key}"
    complete = prefix / ".complete"
    if not complete.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                fill(prefix)
                complete.touch()
    return prefix


def _from_conda(name: str, packages: tuple[str, ...], what: str, say: Callable[[str], None]) -> Path:
    return cached(name, packages, lambda prefix: _run_to_completion(_install(prefix, packages, what, say))) / "bin"


def _run_to_completion(work: Coroutine[None, None, None]) -> None:
    """Runs a coroutine on the caller's thread, where Ctrl-C reaches it, or on another if that thread has a loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        asyncio.run(work)
    else:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, work).result()


async def _install(prefix: Path, packages: tuple[str, ...], what: str, say: Callable[[str], None]) -> None:
    import rattler

    downloads = prefix.parent / "conda"
    say(f"Looking up {what} on {CHANNEL}")
    try:
        gateway = rattler.Gateway(cache_dir=downloads / "repodata", show_progress=True)
        records = await rattler.solve([CHANNEL], packages, gateway, virtual_packages=rattler.VirtualPackage.detect())
        say(f"Downloading {sum(record.size or 0 for record in records) / 1e6:.0f} MB into {prefix.parent}")
        await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=True)
    except Exception as error:  # rattler's errors share no narrower base class.
        raise ClusterError(f"cannot fetch {what} from {CHANNEL}; check the network and proxy: {error}") from error

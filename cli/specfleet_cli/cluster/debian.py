"""Unpacks programs that conda-forge lacks from the host's own apt sources, without root."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from specfleet_cli.cluster.paths import ClusterError
from specfleet_cli.cluster.tools import cached

_TEMPLATES_PATH = b"/usr/share/prometheus/alertmanager"
"""Where Debian's build of Alertmanager reads its templates. It has no flag for another path."""
_RELATIVE_TEMPLATES_PATH = b".////share/prometheus/alertmanager"
"""The same folder as seen from `usr`, padded to the same length, so that it can replace the other in the program."""
_TIMEOUT_S = 600
"""The longest that one run of apt-get or dpkg-deb may take."""


def fetch_alertmanager(say: Callable[[str], None]) -> tuple[Path, Path]:
    """Returns the Alertmanager program, and the folder to run it in. One that is on PATH comes first."""
    installed = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")
    if installed:
        return Path(installed).absolute(), Path("/")
    program = Path("usr/bin/prometheus-alertmanager")

    def fill(prefix: Path) -> None:
        unpack(["prometheus-alertmanager"], prefix, say)
        # Our copy is relocated as conda relocates its programs, by editing the path inside the binary.
        binary = (prefix / program).read_bytes()
        (prefix / program).write_bytes(binary.replace(_TEMPLATES_PATH, _RELATIVE_TEMPLATES_PATH))

    prefix = cached("alertmanager", 1, fill)
    return prefix / program, prefix / "usr"


def unpack(packages: Sequence[str], prefix: Path, say: Callable[[str], None]) -> None:
    """Unpacks into `prefix` the first of the packages that the host's sources have. apt checks its signature."""
    name = packages[0]
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise ClusterError(f"{name} is not on PATH, and there is no apt to fetch it with; install it and try again")
    say(f"Fetching {name} with apt, into {prefix.parent}")
    with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
        folder = Path(scratch)

        def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
            try:
                return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_TIMEOUT_S)
            except subprocess.TimeoutExpired as error:
                raise ClusterError(f"cannot fetch {name}: {command[0]} did not finish in {_TIMEOUT_S} s") from error

        # The system's package lists may be stale or absent, and only root can renew them. So apt gets private lists,
        # and must not run the system's update hooks for them.
        (folder / "lists" / "partial").mkdir(parents=True)
        hooks = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success")
        (folder / "apt.conf").write_text("".join(f"#clear APT::Update::{hook};\n" for hook in hooks))
        private_folders = [f"--option=Dir::State::Lists={folder / 'lists'}", f"--option=Dir::Cache={folder}"]
        apt = ["apt-get", f"--config-file={folder / 'apt.conf'}", *private_folders]
        problems = run(*apt, "update").stderr  # Not fatal, since an unrelated source may be what fails.
        for package in packages:
            problems += run(*apt, "download", package).stderr
            for archive in folder.glob("*.deb"):
                done = run("dpkg-deb", "--extract", archive, prefix)
                if done.returncode:
                    raise ClusterError(f"cannot unpack {archive.name}: {done.stderr.strip()}")
                return
    raise ClusterError(f"cannot fetch {name} with apt; check the network, or put it on PATH:\n{problems.strip()}")

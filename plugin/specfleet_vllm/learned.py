"""Puts a copy of a learned draft in the place of the base draft, if that can be done in good time."""

import json
import os
import shutil
import tempfile
import threading
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open

from specfleet_store.drafts import LEARNED_NAME, download_learned
from specfleet_store.store import open_store
from specfleet_vllm import group
from specfleet_vllm.failures import StartupError, TryAgain

_COPY_LIMIT_S = 180
_METHOD = "draft_model"


@contextmanager
def learned_config(
    config: dict[str, Any] | None, args: Namespace, limit_s: float = _COPY_LIMIT_S
) -> Iterator[dict[str, Any] | None]:
    """Yields the speculative config with a copy of `--learned-draft` as its model, or None if the base must serve."""
    name = args.learned_draft
    if not LEARNED_NAME.fullmatch(name):
        raise StartupError(f"--learned-draft must be like 0123456789abcdef/v1, not {name!r}")
    if not config or config.get("model") in (None, "ngram", "[ngram]") or config.get("method") not in (None, _METHOD):
        print(f"specfleet: the learned draft {name} is not used: --speculative-config has no draft model", flush=True)
        yield None
        return
    # A container's first process always has the same id, so after a kill it finds and clears its old copy.
    folder = Path(tempfile.gettempdir(), f"specfleet-learned-draft-{os.getpid()}")
    try:
        obstacle = _fetch_in_group(args, folder, limit_s) if args.nnodes > 1 else _fetch(args, folder, limit_s)
        if obstacle:
            shutil.rmtree(folder, ignore_errors=True)
            print(f"specfleet: the base draft serves in place of the learned draft {name}: {obstacle}", flush=True)
            yield None
        else:
            print(f"specfleet: the learned draft {name} serves", flush=True)
            kept = {key: value for key, value in config.items() if key not in ("revision", "code_revision")}
            yield kept | {"model": str(folder), "method": _METHOD}
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _fetch_in_group(args: Namespace, folder: Path, limit_s: float) -> str | None:
    """Like `_fetch`, but the leader chooses for all, since ranks that disagreed would mix two drafts."""
    address = (args.master_addr, args.master_port + 1)
    if args.node_rank == 0:
        obstacle = _fetch(args, folder, limit_s)
        group.announce_choice(address, obstacle is None)
        return obstacle
    if not group.follow_choice(address):
        return "the leader has no copy of it"
    obstacle = _fetch(args, folder, limit_s)
    if obstacle:
        raise TryAgain(f"cannot copy the learned draft {args.learned_draft}, which the leader serves: {obstacle}")
    return None


def _fetch(args: Namespace, folder: Path, limit_s: float) -> str | None:
    """Makes `folder`, with a whole copy of the learned draft. Returns why it could not, or None."""
    obstacle: Future[str | None] = Future()

    def copy() -> None:
        try:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(mode=0o700)
            download_learned(open_store(args.capture), args.learned_draft, folder)
            _check(folder)
        except Exception as error:  # safetensors raises a type of its own, and boto3 may be missing.
            obstacle.set_result(f"{type(error).__name__}: {error}")
        else:
            obstacle.set_result(None)

    # A read from a volume that hangs cannot be cancelled, and the interpreter would wait for a pool's thread at exit.
    threading.Thread(target=copy, name="learned-draft", daemon=True).start()
    wait([obstacle], limit_s)
    return obstacle.result() if obstacle.done() else f"copying it took over {limit_s:g} s"


def _check(folder: Path) -> None:
    """Raises for a damaged file, which would end vLLM's start."""
    if "model_type" not in json.loads((folder / "config.json").read_bytes()):
        raise ValueError("its config.json has no model_type")
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    for name in names:
        safe_open(folder / name, framework="numpy")  # It compares the header with the file's size.

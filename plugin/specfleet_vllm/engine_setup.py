"""Sets vLLM's arguments so that K can change while it serves or, where it cannot, stays at the policy's."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from specfleet_vllm import compatibility
from specfleet_vllm.lengths import batch_size_table
from specfleet_vllm.policy import K_LIMIT, Policy

_LIVE_METHODS = ("draft_model", "eagle", "eagle3", "dflash", "mtp", "ngram")
_TABLE = "num_speculative_tokens_per_batch_size"
_FIXED_K = 4
"""The K of a server that cannot change it, when the policy leaves the choice to the server."""
_DEFAULT_MAX_SEQUENCES = 256
"""The least of vLLM's defaults for `--max-num-seqs` on a GPU."""


@dataclass(frozen=True)
class Setup:
    """How the server was set up."""

    largest_k: int
    """The longest draft that it can make. If K is fixed, the length of every draft."""
    ngram: bool = False
    fixed_because: str | None = None
    """Why K cannot change, or None if it can."""


def set_up(args: Namespace, policy: Policy, vllm_package: Path) -> Setup:
    """Edits the parsed arguments of `vllm serve`, whose `speculative_config` must name its method and its K.

    Raises ValueError for arguments that cannot be honoured.
    """
    speculation = args.speculative_config
    if not speculation:
        return Setup(largest_k=0)
    largest_k = speculation.get("num_speculative_tokens")
    if type(largest_k) is not int or not 1 <= largest_k <= K_LIMIT:
        raise ValueError(f"--speculative-config needs num_speculative_tokens, the largest K, from 1 to {K_LIMIT}")
    if speculation.get(_TABLE):
        raise ValueError(f"leave {_TABLE} out of --speculative-config: the plugin chooses K for each step")
    ngram = speculation["method"] == "ngram"

    obstacle = _obstacle(args) or compatibility.check(vllm_package)
    if obstacle:
        k = policy.max_length(largest_k, ngram=ngram)
        if ngram or policy == Policy():
            k = min(k, _FIXED_K)
        args.speculative_config = speculation | {"num_speculative_tokens": k} if k else None
        return Setup(k, ngram, obstacle)

    table = batch_size_table(largest_k, args.max_num_seqs or _DEFAULT_MAX_SEQUENCES)
    args.speculative_config = speculation | {_TABLE: table}
    args.scheduler_cls = "specfleet_vllm.scheduler.create_scheduler"
    args.worker_extension_cls = "specfleet_vllm.worker.WorkerExtension"
    return Setup(largest_k, ngram)


def _obstacle(args: Namespace) -> str | None:
    """The argument, if any, with which vLLM cannot change K."""
    method = args.speculative_config["method"]
    if method not in _LIVE_METHODS:
        return f"vLLM cannot change K with the method {method}"
    if args.speculative_config.get("parallel_drafting") and method != "dflash":
        return "vLLM cannot change K with parallel_drafting"
    if args.data_parallel_size > 1:
        return "vLLM cannot change K with --data-parallel-size"
    if args.scheduler_cls or args.worker_extension_cls:
        return "the plugin needs --scheduler-cls and --worker-extension-cls for itself"
    return None

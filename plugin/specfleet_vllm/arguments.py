"""Reads the arguments of `vllm serve`, and adjusts them and the environment so that nothing gets past the plugin."""

import os
import socket
from argparse import Namespace
from collections.abc import Mapping, MutableMapping
from typing import Any, NoReturn

from specfleet_vllm import capture_settings
from specfleet_vllm.access import API_KEY_ENV, CONTROL_TOKEN_ENV, Secrets, normalize
from specfleet_vllm.adapters import Choice, read_choices
from specfleet_vllm.failures import StartupError
from specfleet_vllm.policy import Policy

HOST_ENV = "SPECFLEET_HOST"
POLICY_ENV = "SPECFLEET_POLICY"
ADAPTERS_ENV = "SPECFLEET_ADAPTERS"

USAGE = """\
usage: python3 -m specfleet_vllm MODEL [FLAGS...]

Runs `vllm serve MODEL FLAGS...` with a scheduler that chooses each step's draft length.
The model, the draft and the adapters may also be s3:// or oci:// URLs, which the plugin fetches.

  python3 -m specfleet_vllm HuggingFaceTB/SmolLM2-1.7B-Instruct \\
      --speculative-config '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_speculative_tokens": 8}'

Flags:
  --speculative-config JSON  As in vLLM, but num_speculative_tokens is the largest K, and the method
                             is read from the draft. With no draft, give {"method": "ngram", ...}.
  --require-api-key          Refuse to start without an API key.
  --shutdown-timeout S       The longest wait for running requests after SIGTERM. Default: no limit.
  --capture DIR              Sample finished replies into this folder or s3:// URL. They are user data.
  --capture-ratio R          The share of requests that are sampled. Default: 1.
  --capture-retention TIME   How long a sample is kept. Default: 168h.
  --capture-max-size SIZE    The most that samples may take up. The oldest go first. Default: 1Gi.
  --learned-draft LINEAGE/vN Serve this version from DIR/drafts in place of the draft. If it cannot be
                             copied within three minutes, the draft in --speculative-config serves.
  --help=all, --help=WORD    List vLLM's own flags, or those that match.

Variables:
  SPECFLEET_POLICY           The starting policy, such as {"mode": "fixed", "k": 2}.
                             Default: adaptive, up to the largest K.
  SPECFLEET_ADAPTERS         With --enable-lora: the adapters to start with, such as
                             [{"name": "sql", "model": "org/sql-lora"}]. PUT /specfleet/adapters changes them.
  SPECFLEET_API_KEY          The key for all routes but /health, /livez and /metrics.
  SPECFLEET_CONTROL_TOKEN    The token for PUT /specfleet/policy and every other route that can change
                             the server. Without it they are closed.
  SPECFLEET_HOST             The address to bind, in place of --host.
"""

_OTHER_FRONT_ENDS = ("grpc", "grpc_port", "data_parallel_multi_port_external_lb")
"""These flags serve requests from somewhere that the middleware is not."""


def prepare_environment(environ: MutableMapping[str, str]) -> None:
    """Sets the variables that vLLM reads. Call it before vLLM is imported."""
    if environ.get("VLLM_USE_RUST_FRONTEND") == "1":
        raise StartupError("vLLM's Rust front end has none of the plugin's routes; unset VLLM_USE_RUST_FRONTEND")
    environ["VLLM_USE_RUST_FRONTEND"] = "0"  # Left open, vLLM may choose it.
    environ["VLLM_NO_USAGE_STATS"] = "1"
    environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # As `vllm serve` does.
    environ.pop("PROMETHEUS_MULTIPROC_DIR", None)  # With it, /metrics would show none of the plugin's.
    # Python's resource tracker outlives the launcher, and would print its warnings after the line that names a cause.
    filters = [environ.get("PYTHONWARNINGS"), "ignore:::multiprocessing.resource_tracker"]
    environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))
    if environ.get(HOST_ENV):
        environ["VLLM_HOST_IP"] = environ[HOST_ENV]


def parse(argv: list[str]) -> tuple[Any, Namespace]:
    """Returns vLLM's `serve` command, and the arguments as its own parser reads them."""
    try:
        from vllm.entrypoints.cli.serve import ServeSubcommand
        from vllm.utils.argparse_utils import FlexibleArgumentParser
    except ModuleNotFoundError as error:
        raise StartupError(f"the plugin needs vLLM 0.32 or later in this Python environment: {error}") from None

    class Parser(FlexibleArgumentParser):  # type: ignore[misc]
        def error(self, message: str) -> NoReturn:
            raise StartupError(f"vLLM refuses its flags: {message}")

    command = ServeSubcommand()
    parser = Parser(prog="python3 -m specfleet_vllm")
    serve = command.subparser_init(parser.add_subparsers(dest="subparser"))
    serve.add_argument("--require-api-key", action="store_true", help="Refuse to start without an API key.")
    capture_settings.add_flags(serve)
    args: Namespace = parser.parse_args(["serve", *argv])
    args.model = args.model_tag or args.model
    args.host = address_to_bind(os.environ.get(HOST_ENV) or args.host)
    return command, args


def address_to_bind(host: str | None) -> str | None:
    """Makes 0.0.0.0 mean every address of both families, since a pod's spec cannot know which the cluster uses."""
    if host != "0.0.0.0" or not socket.has_dualstack_ipv6():
        return host
    with socket.socket(socket.AF_INET6) as probe:  # vLLM leaves this option at the system's default.
        return host if probe.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY) else "::"


def keep_one_server(args: Namespace) -> None:
    """Makes this process the only one that takes requests."""
    for name in _OTHER_FRONT_ENDS:
        value = getattr(args, name, None)
        if value is not None and value is not False:
            raise StartupError(f"--{name.replace('_', '-')} would serve requests past the plugin; leave it out")
    if args.headless:
        return
    if args.api_server_count not in (None, 1):
        raise StartupError("the plugin needs one API server; leave out --api-server-count")
    args.api_server_count = 1  # Under data parallelism the default is one for each rank.


def take_api_keys(args: Namespace, environ: MutableMapping[str, str]) -> Secrets:
    """Takes the keys away from vLLM, which guards only some routes with them. The flag overrides the variables."""
    sources = {
        "--api-key": args.api_key,
        API_KEY_ENV: [environ.pop(API_KEY_ENV)] if API_KEY_ENV in environ else None,
        "VLLM_API_KEY": list(filter(None, [environ.pop("VLLM_API_KEY", None)])),
    }
    args.api_key = None
    for source, keys in sources.items():
        if keys:
            return Secrets(f"the API key in {source}", keys)
    if args.require_api_key:
        raise StartupError(f"--require-api-key needs a key; set {API_KEY_ENV} or --api-key")
    return Secrets("the API key")


def take_control_token(environ: MutableMapping[str, str]) -> str:
    """Returns the token, or "" if there is none, and hides it from vLLM's processes."""
    return normalize(environ.pop(CONTROL_TOKEN_ENV, ""))


def starting_adapters(args: Namespace, environ: Mapping[str, str]) -> list[Choice] | None:
    """Returns None if no list is given."""
    if not environ.get(ADAPTERS_ENV):
        return None
    if not args.enable_lora or args.nnodes > 1:
        raise StartupError(f"{ADAPTERS_ENV} needs --enable-lora, and a server of one node")
    try:
        return read_choices(environ[ADAPTERS_ENV])
    except ValueError as error:
        raise StartupError(f"{ADAPTERS_ENV}: {error}") from None


def starting_policy(environ: Mapping[str, str]) -> Policy | None:
    try:
        return Policy.from_json(environ[POLICY_ENV]) if environ.get(POLICY_ENV) else None
    except ValueError as error:
        raise StartupError(f"{POLICY_ENV}: {error}") from None

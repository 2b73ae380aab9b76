"""Puts the plugin's parts into vLLM's arguments, and runs vLLM's server or one of its headless workers."""

import os
import signal
import tempfile
from argparse import Namespace
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import vllm
from prometheus_client import REGISTRY
from vllm import envs
from vllm.logger import configure_logging_from_args

from specfleet_vllm import arguments, capture_settings, compatibility, draft, failures, group, remote, watchdog
from specfleet_vllm.access import CONTROL_TOKEN_ENV, Secrets
from specfleet_vllm.adapters import MAX_ADAPTERS, Adapters, Choice, required_names
from specfleet_vllm.capture import Capture
from specfleet_vllm.channel import Channel
from specfleet_vllm.checkpoints import Checkpoint, safe_load_format
from specfleet_vllm.drain import Drain
from specfleet_vllm.engine_setup import Setup, set_up
from specfleet_vllm.failed_requests import FailedRequests
from specfleet_vllm.failures import EXIT_CRASH, Failure, StartupError
from specfleet_vllm.learned import learned_config
from specfleet_vllm.metrics import BUCKETS_S, PluginCollector
from specfleet_vllm.middleware import Middleware, PolicyIsFixed, ServerState
from specfleet_vllm.policy import Mode, Policy
from specfleet_vllm.served_name import HidePath
from specfleet_vllm.target_check import TargetCheck, score_engine
from specfleet_vllm.tenant_setup import set_up_tenants
from specfleet_vllm.usage import UsageLedger

_VLLM_PACKAGE = Path(vllm.__file__).parent
_LIST_WAIT_S = 12
"""How long a server that started with a list of adapters waits for the present one: two of the operator's passes."""


def run(command: Any, args: Namespace, notes: Path) -> Failure | None:
    """Returns when vLLM has ended, with the failure if nobody asked it to. A failed start raises."""
    with ExitStack() as at_exit:
        return _run(command, args, notes, at_exit)


def _run(command: Any, args: Namespace, notes: Path, at_exit: ExitStack) -> Failure | None:
    configure_logging_from_args(args)
    arguments.keep_one_server(args)
    api_keys = arguments.take_api_keys(args, os.environ)
    token = arguments.take_control_token(os.environ)
    control_token = Secrets(CONTROL_TOKEN_ENV, filter(None, [token]))
    policy = arguments.starting_policy(os.environ)
    first_adapters = arguments.starting_adapters(args, os.environ)
    settings = capture_settings.read(args)
    command.validate(args)

    target = args.model
    args.served_model_name = args.served_model_name or [target]  # vLLM may know it only by its folder.
    draft_labels = _prepare_models(args, at_exit)
    setup = _set_up(args, policy or Policy())
    if args.enable_lora:
        args.worker_extension_cls = args.worker_extension_cls or "specfleet_vllm.lora_worker.WorkerExtension"
    channel = Channel.create(_policy_in_force(policy, setup))
    gateway_token = set_up_tenants(args, token, _VLLM_PACKAGE)
    if args.headless:
        return _run_worker(command, args, token, notes)

    check = TargetCheck((policy or Policy()).max_bits_per_byte, partial(score_engine, vllm_package=_VLLM_PACKAGE))

    def set_policy(policy: Policy) -> None:
        was_withheld = check.withheld
        check.set_limit(policy.max_bits_per_byte)
        if not setup.fixed_because:
            channel.write_policy(policy)
        elif not was_withheld:  # Otherwise the limit is what the caller wants to change.
            raise PolicyIsFixed(setup.fixed_because)

    draft_labels = draft_labels if args.speculative_config else None
    capture = at_exit.enter_context(closing(Capture(settings, target, _VLLM_PACKAGE))) if settings else None
    adapters = _adapters(args, first_adapters, at_exit, has_control=bool(token))
    name = args.served_model_name[0]
    failed = FailedRequests()
    parts: dict[str, Any] = {"capture": capture, "adapters": adapters, "check": check, "failed": failed}
    REGISTRY.register(PluginCollector(name, channel, setup, draft_labels, knows_tenants=bool(gateway_token), **parts))
    if hasattr(args, "custom_histogram_buckets"):
        args.custom_histogram_buckets = BUCKETS_S | (args.custom_histogram_buckets or {})
    drain = Drain(stop=partial(signal.raise_signal, signal.SIGINT), limit_s=args.shutdown_timeout)
    args.shutdown_timeout = 0
    # vLLM applies this limit only to the workers of a model on several GPUs.
    watch = partial(watchdog.watch, limit_s=envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, notes=notes)
    state = ServerState(api_keys, control_token, drain, set_policy, watch=watch, gateway_token=gateway_token, **parts)
    state.usage = UsageLedger(_VLLM_PACKAGE) if gateway_token else None
    return _serve(command, args, state, notes)


def _adapters(args: Namespace, first: list[Choice] | None, at_exit: ExitStack, *, has_control: bool) -> Adapters | None:
    """Returns None if the plugin loads no adapter. vLLM's own flags for them work all the same."""
    if not args.enable_lora or args.nnodes > 1:
        return None
    change = compatibility.first_change(_VLLM_PACKAGE, compatibility.LORA_RELIANCES)
    if change and first is not None:
        raise StartupError(f"the plugin cannot load adapters into this vLLM: {change}")
    if change:
        return None
    from specfleet_vllm.lora import VllmLoader

    # An adapter that left the host's memory would be read from disk in the middle of a step.
    args.max_cpu_loras = args.max_cpu_loras or max(args.max_loras, 2 * MAX_ADAPTERS)
    folder = at_exit.enter_context(tempfile.TemporaryDirectory(prefix="specfleet-adapters-"))
    list_wait_s = _LIST_WAIT_S if has_control and first is not None else 0
    return Adapters(
        VllmLoader(Path(folder), args),
        first or (),
        list_wait_s=list_wait_s,
        required=required_names(os.environ[arguments.ADAPTERS_ENV]) if first else (),
        stop=partial(signal.raise_signal, signal.SIGINT),
    )


def _prepare_models(args: Namespace, at_exit: ExitStack) -> dict[str, str] | None:
    """Fetches URLs, sets the load format and completes the speculative config. Returns the draft's labels, if any."""
    config = draft.speculative_config(args)
    source = draft.draft_checkpoint(config, args) or Checkpoint.of(args.model, args.revision, args)
    config = remote.fetch_models(args, config)
    target = Checkpoint.of(args.model, args.revision, args)
    with_learned = at_exit.enter_context(learned_config(config, args)) if args.learned_draft else None
    config = with_learned or config
    checkpoint = draft.draft_checkpoint(config, args)
    args.load_format = safe_load_format(args.load_format, [target, checkpoint] if checkpoint else [target])
    if config is None:
        return None
    config = draft.fit_target(config, partial(draft.copies_state, args))
    config = draft.complete(config, target, checkpoint, detect=partial(draft.ask_vllm, args))
    args.speculative_config = config
    if not config.get("method"):
        raise StartupError('--speculative-config needs a draft in "model", or "method": "ngram"')
    if checkpoint is None and config["method"] != "mtp":
        return None
    learned = args.learned_draft if with_learned else ""
    return {"model": source.name, "revision": source.revision or "", "quantization": "auto", "learned": learned}


def _set_up(args: Namespace, policy: Policy) -> Setup:
    try:
        setup = set_up(args, policy, _VLLM_PACKAGE)
    except ValueError as error:
        raise StartupError(str(error)) from None
    if setup.fixed_because:
        print(f"specfleet: K is fixed at {setup.largest_k}: {setup.fixed_because}", flush=True)
    elif args.speculative_config:
        print(f"specfleet: drafting by {args.speculative_config['method']}, up to K = {setup.largest_k}", flush=True)
    return setup


def _policy_in_force(given: Policy | None, setup: Setup) -> Policy:
    if setup.fixed_because:
        return Policy(Mode.FIXED, setup.largest_k, lookup=False)
    return given or Policy(k=setup.largest_k)


def _serve(command: Any, args: Namespace, state: ServerState, notes: Path) -> Failure | None:
    Middleware.default_state = state
    ours = [f"{each.__module__}.{each.__name__}" for each in (HidePath, Middleware)]
    args.middleware = [*args.middleware, *ours]  # The last is outermost.
    try:
        command.cmd(args)
    except Exception as error:
        if not state.has_served:
            raise
        return Failure(EXIT_CRASH, failures.diagnose(error, notes).cause)
    if state.adapters and state.adapters.failure:
        return state.adapters.failure
    if state.was_stopped:
        return None
    failure = failures.noted_failure(notes)  # vLLM returns as usual after its engine has died.
    return Failure(EXIT_CRASH, f"while serving, {failure.cause if failure else failures.DIED_SILENTLY}")


def _run_worker(command: Any, args: Namespace, control_token: str, notes: Path) -> Failure | None:
    def run_vllm() -> None:
        try:
            command.cmd(args)
        except Exception as error:
            failures.note(error, notes)
            raise

    if args.nnodes == 1:  # A rank of data parallelism, which has no leader's store to watch.
        command.cmd(args)
        return None
    if group.run_worker(run_vllm, group.Leader(args.master_addr, args.master_port, args.port, control_token)):
        return None
    return failures.noted_failure(notes) or Failure(EXIT_CRASH, failures.DIED_SILENTLY)

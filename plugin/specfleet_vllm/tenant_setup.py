"""Decides at start how much of the support for tenants this vLLM allows, and gives it a scheduler for them."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from specfleet_store.tenants import gateway_token
from specfleet_vllm import compatibility
from specfleet_vllm.access import Secrets

_SCHEDULER = "specfleet_vllm.tenant_scheduler.create_scheduler"


def set_up_tenants(args: Namespace, control_token: str, vllm_package: Path) -> Secrets:
    """Returns the gateway token. There is none unless tenants' caches can be kept apart."""
    no_token = Secrets("the gateway token")
    if not control_token:
        return no_token
    change = compatibility.first_change(vllm_package, compatibility.TENANT_SCOPE_RELIANCES)
    if change:
        print(f"specfleet: no endpoint can use this server: {change}", flush=True)
        return no_token
    change = compatibility.first_change(vllm_package, compatibility.TENANT_SCHEDULING_RELIANCES)
    if change:
        _warn_of_no_priorities(change)
    elif not (args.scheduler_cls or "").startswith("specfleet_vllm."):
        _replace_stock_scheduler()
    return Secrets("the gateway token", [gateway_token(control_token)])


def _replace_stock_scheduler() -> None:
    """Some models bring a scheduler, and refuse or lose it under `--scheduler-cls`. So this waits for vLLM's choice."""
    from vllm.engine.arg_utils import EngineArgs

    stock_create = EngineArgs.create_engine_config

    def create_engine_config(*positional: Any, **keywords: Any) -> Any:
        config = stock_create(*positional, **keywords)
        if config.scheduler_config.scheduler_cls:
            _warn_of_no_priorities(f"the scheduler is {config.scheduler_config.scheduler_cls}")
        else:
            config.scheduler_config.scheduler_cls = _SCHEDULER
        return config

    EngineArgs.create_engine_config = create_engine_config


def _warn_of_no_priorities(cause: str) -> None:
    print(f"specfleet: tenants get no priorities or equal shares: {cause}", flush=True)

"""`specfleet operator`: reads the flags and runs the operator."""

import asyncio
import logging
import os
import re
from importlib.metadata import version
from typing import Annotated, Any

import typer

from specfleet_api.settings import HOST_ENV
from specfleet_api.util.duration import seconds
from specfleet_api.vllm import VLLM_CPU_IMAGE, VLLM_IMAGE
from specfleet_cli.commands.extras import lacking
from specfleet_cli.commands.failures import fail

_NAMESPACE = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_REFERENCE = rf"{_NAMESPACE}/[a-z0-9]([-.a-z0-9]{{0,251}}[a-z0-9])?"
_DURATION = r"(?=.*[1-9])(\d{1,4}h)?(\d{1,5}m)?(\d{1,6}s)?"


def _option(name: str, text: str, **settings: Any) -> Any:
    """An option that can also be set by the variable SPECFLEET_<name>, which is how the chart sets it."""
    return typer.Option(envvar=f"SPECFLEET_{name}", help=text, **settings)


def _allow(name: str, what: str) -> Any:
    """An option that adds to one of the operator's allow-lists."""
    return _option(f"ALLOW_{name}", f"{what}; * matches anything. Repeatable.")


def _shaped(name: str, pattern: str, shape: str, text: str) -> Any:
    """An option whose value must match `pattern`. `shape` says that in words, for the error."""

    def check(value: str | None) -> str | None:
        if value is not None and not re.fullmatch(pattern, value):
            raise typer.BadParameter(f"{value!r} is not {shape}")
        return value

    return _option(name, text, callback=check)


def _split(reference: str | None) -> tuple[str, str] | None:
    """Splits NAMESPACE/NAME."""
    return reference.partition("/")[::2] if reference else None


def command(
    kubeconfig: Annotated[
        str | None,
        typer.Option(envvar="KUBECONFIG", help="The cluster to manage. By default, the one that this pod runs in."),
    ] = None,
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between passes over a resource.")] = 5,
    engine_image: Annotated[
        str | None, typer.Option(help="For resources that name no image. By default, specfleet-engine:VERSION.")
    ] = None,
    vllm_image: Annotated[str, typer.Option(help="For those with runtime vLLM, on GPUs.")] = VLLM_IMAGE,
    vllm_cpu_image: Annotated[str, typer.Option(help="For those with runtime vLLM and device cpu.")] = VLLM_CPU_IMAGE,
    allow_image: Annotated[
        list[str] | None, typer.Option(help="An image that spec.image may name; * matches anything. Repeatable.")
    ] = None,
    host: Annotated[
        str, typer.Option(help=f"The address of /livez, /health, /metrics and /alerts. {HOST_ENV} overrides it.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Their port.")] = 8080,
    allow_service_account: Annotated[
        list[str] | None, _allow("SERVICE_ACCOUNT", "A ServiceAccount that engine pods may use")
    ] = None,
    allow_host_path: Annotated[list[str] | None, _allow("HOST_PATH", "A host path that engine pods may mount")] = None,
    allow_env: Annotated[list[str] | None, _allow("ENV", "A variable that podTemplate may set")] = None,
    allow_annotation: Annotated[
        list[str] | None, _allow("ANNOTATION", "An annotation that podTemplate may set")
    ] = None,
    allow_label: Annotated[list[str] | None, _allow("LABEL", "A label that podTemplate may set")] = None,
    allow_runtime_class: Annotated[
        list[str] | None, _allow("RUNTIME_CLASS", "A RuntimeClass that engine pods may use")
    ] = None,
    allow_priority_class: Annotated[
        list[str] | None, _allow("PRIORITY_CLASS", "A PriorityClass that engine pods may use")
    ] = None,
    allow_pull_secret: Annotated[
        list[str] | None, _allow("PULL_SECRET", "A Secret that imagePullSecrets may name")
    ] = None,
    allow_config_map: Annotated[list[str] | None, _allow("CONFIG_MAP", "A ConfigMap that engine pods may read")] = None,
    allow_claim: Annotated[
        list[str] | None, _allow("CLAIM", "A PersistentVolumeClaim that engine pods may mount")
    ] = None,
    allow_spillover_host: Annotated[
        list[str] | None, _allow("SPILLOVER_HOST", "A HOST, with port 443, or HOST:PORT that endpoints may spill to")
    ] = None,
    namespace: Annotated[
        str | None,
        _shaped("NAMESPACE", _NAMESPACE, "a namespace's name", "The only namespace to manage. By default, all."),
    ] = None,
    lease: Annotated[
        str | None,
        _shaped(
            "LEASE", _REFERENCE, "NAMESPACE/NAME", "NAMESPACE/NAME of the Lease that elects one of several operators."
        ),
    ] = None,
    lease_duration: Annotated[
        int, _option("LEASE_DURATION", "Seconds after which a standby replaces a silent leader.", min=3, max=3600)
    ] = 15,
    pod: Annotated[
        str | None, _option("POD", "This process's pod, in the Lease's namespace. It is labelled while it leads.")
    ] = None,
    alert_secret: Annotated[
        str | None,
        _shaped(
            "ALERT_SECRET",
            _REFERENCE,
            "NAMESPACE/NAME",
            "NAMESPACE/NAME of the Secret of tokens. It switches /alerts on.",
        ),
    ] = None,
    alert_expiry: Annotated[
        str,
        _shaped(
            "ALERT_EXPIRY",
            _DURATION,
            "a duration over zero, such as 15m",
            "How long an alert lasts unless it is repeated.",
        ),
    ] = "15m",
) -> None:
    """Run the Kubernetes operator."""
    if pod and not lease:
        raise typer.BadParameter("it needs --lease", param_hint="--pod")
    try:
        from specfleet_api.kube.credentials import CredentialsError
        from specfleet_operator.controller.watch import WatchBroken
        from specfleet_operator.main import Options, run
        from specfleet_operator.render.images import ImagePolicy
        from specfleet_operator.validation.allowlist import Allowlist
        from specfleet_operator.validation.spillover import parse_entry
    except ModuleNotFoundError as error:
        fail(lacking("operator", error.name, "operator"))
    for entry in allow_spillover_host or ():
        try:
            parse_entry(entry)
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint="--allow-spillover-host") from None

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("specfleet_operator").setLevel(logging.INFO)
    images = ImagePolicy(
        engine_image or f"specfleet-engine:{version('specfleet')}",
        tuple(allow_image or ()),
        vllm=vllm_image,
        vllm_cpu=vllm_cpu_image,
    )
    options = Options(
        namespace=namespace,
        allowed=Allowlist(
            service_accounts=tuple(allow_service_account or ()),
            host_paths=tuple(allow_host_path or ()),
            env=tuple(allow_env or ()),
            annotations=tuple(allow_annotation or ()),
            labels=tuple(allow_label or ()),
            runtime_classes=tuple(allow_runtime_class or ()),
            priority_classes=tuple(allow_priority_class or ()),
            pull_secrets=tuple(allow_pull_secret or ()),
            config_maps=tuple(allow_config_map or ()),
            claims=tuple(allow_claim or ()),
            spillover_hosts=tuple(allow_spillover_host or ()),
        ),
        lease=_split(lease),
        lease_duration_s=lease_duration,
        pod=pod,
        alert_secret=_split(alert_secret),
        alert_expiry_s=seconds(alert_expiry),
    )
    host = os.environ.get(HOST_ENV) or host
    try:
        asyncio.run(run(kubeconfig, images, interval_s=interval, host=host, port=port, options=options))
    except (CredentialsError, OSError, WatchBroken) as error:
        fail(error)

"""The operator's allow-list: what a resource may ask for beyond a restricted pod. Images have their own list."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Allowlist:
    """The chart's `engine.allowed*` values. Each is empty by default, and in an entry `*` matches anything."""

    service_accounts: tuple[str, ...] = ()
    host_paths: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    """Names of variables, beyond those that every template may set."""
    annotations: tuple[str, ...] = ()
    """Keys of pod annotations, beyond those that every template may set."""
    labels: tuple[str, ...] = ()
    """Keys of pod labels, likewise."""
    runtime_classes: tuple[str, ...] = ()
    priority_classes: tuple[str, ...] = ()
    pull_secrets: tuple[str, ...] = ()
    config_maps: tuple[str, ...] = ()
    claims: tuple[str, ...] = ()
    """PersistentVolumeClaims, beyond those whose name says that they hold models."""
    spillover_hosts: tuple[str, ...] = ()
    """The chart's `endpoint.allowedSpilloverHosts`: HOST, which means its port 443, or HOST:PORT."""

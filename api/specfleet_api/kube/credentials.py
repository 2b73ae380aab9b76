"""Loads credentials for the API server. Only the operator's and the gateway's extras install its client."""

import os
from pathlib import Path

import yaml
from kubernetes.aio import client, config


class CredentialsError(Exception):
    """There are no usable credentials. The message names the cause."""


async def load_credentials(kubeconfig: str | None) -> client.Configuration:
    """Reads the kubeconfig given, or else the pod's own credentials. It never reads ~/.kube/config."""
    if kubeconfig and not any(Path(file).expanduser().is_file() for file in kubeconfig.split(os.pathsep)):
        raise CredentialsError(f"the kubeconfig {kubeconfig} does not exist")
    configuration = client.Configuration()
    try:
        if kubeconfig:
            await config.load_kube_config(kubeconfig, client_configuration=configuration, persist_config=False)
        else:
            config.load_incluster_config(configuration, try_refresh_token=False)
    except (config.ConfigException, OSError, yaml.YAMLError, ValueError, TypeError, AttributeError) as error:
        if kubeconfig:
            raise CredentialsError(f"cannot use the kubeconfig {kubeconfig}: {error}") from error
        raise CredentialsError(f"not in a cluster ({error}); pass --kubeconfig or set KUBECONFIG") from error
    configuration.api_key = {name: key.strip() for name, key in configuration.api_key.items()}
    return configuration

"""The command lines of etcd, the API server, the controller manager and the scheduler."""

from dataclasses import dataclass
from pathlib import Path

from specfleet_cli.cluster.credentials import LOOPBACK
from specfleet_cli.cluster.paths import ClusterPaths
from specfleet_cli.cluster.ports import free_ports

# Each name is that of the program, of its process record and of its log.
ETCD = "etcd"
API_SERVER = "kube-apiserver"
CONTROLLER_MANAGER = "kube-controller-manager"
SCHEDULER = "kube-scheduler"

HPA_SYNC_PERIOD_S = 15
"""How often a HorizontalPodAutoscaler is evaluated. This is Kubernetes' own default."""


@dataclass(frozen=True)
class Ports:
    """The loopback ports on which the control plane listens."""

    api: int
    etcd: int
    etcd_peer: int

    @classmethod
    def free(cls) -> "Ports":
        return cls(*free_ports(3))


def url(port: int) -> str:
    return f"https://{LOOPBACK}:{port}"


def commands(layout: ClusterPaths, tools: Path, ports: Ports, hpa_sync_period_s: float) -> dict[str, list[str]]:
    """Returns each component's command line, by its name. `tools` is the folder that holds the programs."""
    pki = layout.pki
    etcd_tls = {
        "cert-file": pki / "etcd.crt",
        "key-file": pki / "etcd.key",
        "trusted-ca-file": pki / "etcd-ca.crt",
        "client-cert-auth": "true",
    }
    # There is one instance of each controller, and nothing reads its health or metrics port.
    single_instance = {"kubeconfig": layout.kubeconfig, "secure-port": 0, "leader-elect": "false"}
    flags: dict[str, dict[str, object]] = {
        ETCD: {
            "data-dir": layout.state / "etcd",
            "logger": "zap",
            "listen-client-urls": url(ports.etcd),
            "advertise-client-urls": url(ports.etcd),
            "listen-peer-urls": url(ports.etcd_peer),
            "initial-advertise-peer-urls": url(ports.etcd_peer),
            "initial-cluster": f"default={url(ports.etcd_peer)}",
            **etcd_tls,
            **{f"peer-{name}": value for name, value in etcd_tls.items()},
        },
        API_SERVER: {
            "bind-address": LOOPBACK,
            "advertise-address": LOOPBACK,
            "secure-port": ports.api,
            "endpoint-reconciler-type": "none",  # Endpoints refuse loopback addresses.
            # Without this, it would dial a webhook's ClusterIP, which may be some other host on the user's network.
            "enable-aggregator-routing": "true",
            "service-cluster-ip-range": "10.96.0.0/16",
            "authorization-mode": "RBAC",
            "allow-privileged": "true",  # As on most real clusters, so that admission alone decides.
            "tls-cert-file": pki / "server.crt",
            "tls-private-key-file": pki / "server.key",
            "client-ca-file": pki / "ca.crt",
            "etcd-servers": url(ports.etcd),
            "etcd-cafile": pki / "etcd-ca.crt",
            "etcd-certfile": pki / "etcd.crt",
            "etcd-keyfile": pki / "etcd.key",
            "kubelet-certificate-authority": pki / "ca.crt",
            "kubelet-client-certificate": pki / "admin.crt",
            "kubelet-client-key": pki / "admin.key",
            "kubelet-preferred-address-types": "InternalIP",
            "service-account-issuer": url(ports.api),
            "service-account-key-file": pki / "service-accounts.key",
            "service-account-signing-key-file": pki / "service-accounts.key",
        },
        CONTROLLER_MANAGER: {
            **single_instance,
            "controllers": "*,-endpoints-controller,-endpointslice-controller",
            "root-ca-file": pki / "ca.crt",
            "service-account-private-key-file": pki / "service-accounts.key",
            "flex-volume-plugin-dir": layout.state / "volume-plugins",  # It creates this, by default under /usr.
            "horizontal-pod-autoscaler-sync-period": f"{hpa_sync_period_s:g}s",
            "kube-api-qps": 200,
            "kube-api-burst": 400,
        },
        SCHEDULER: {**single_instance},
    }
    return {
        program: [str(tools / program), *(f"--{name}={value}" for name, value in settings.items())]
        for program, settings in flags.items()
    }

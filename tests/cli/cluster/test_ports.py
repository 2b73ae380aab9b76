"""The ports of the local cluster's programs."""

import socket
from pathlib import Path

import pytest

from specfleet_cli.cluster.paths import ClusterError
from specfleet_cli.cluster.ports import free_ports


def test_they_differ_and_the_kernel_gives_none_of_them_to_another_socket():
    lowest, highest = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    ports = free_ports(200)
    assert len(set(ports)) == 200
    assert [port for port in ports if lowest <= port <= highest] == []


def test_a_port_that_is_in_use_is_not_chosen():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ClusterError, match=f"fewer than 1 of the ports {port} to {port} are free"):
            free_ports(1, range(port, port + 1))

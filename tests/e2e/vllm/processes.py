"""What the host can see of a pod."""

import psutil


def address(pod):
    return pod["status"]["podIP"]


def main_process(pod):
    return psutil.Process(int(pod["metadata"]["annotations"]["specfleet.dev/pid"]))


def listening_addresses(pod):
    """The addresses at which the pod's processes take TCP connections."""
    main = main_process(pod)
    sockets = [each for process in (main, *main.children(recursive=True)) for each in process.net_connections("tcp")]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}

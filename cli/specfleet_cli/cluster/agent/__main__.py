"""The agent's process: registers the node, runs the pods that are bound to it, and provisions volumes."""

import asyncio
import json
import logging
import signal
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp

from specfleet_cli.cluster.agent.api import Api, ApiError, Json
from specfleet_cli.cluster.agent.environment import host_environment
from specfleet_cli.cluster.agent.logs import serve_logs
from specfleet_cli.cluster.agent.node import NODE, Addresses, host_gpus, keep_registered
from specfleet_cli.cluster.agent.pod import PodWorker
from specfleet_cli.cluster.agent.provisioner import keep_provisioning
from specfleet_cli.cluster.agent.sandbox import Host, Sandbox
from specfleet_cli.cluster.credentials import admin_tls
from specfleet_cli.cluster.paths import ClusterPaths
from specfleet_cli.cluster.processes import Processes, live_pid

log = logging.getLogger("agent")


class Agent:
    """Keeps one running PodWorker for each pod that is bound to the node."""

    def __init__(self, host: Host, group: asyncio.TaskGroup) -> None:
        self.addresses = Addresses()
        self.workers: dict[str, PodWorker] = {}
        """By the pod's uid. A worker stays until its processes have ended and the API server has removed the pod."""
        self._host = host
        self._group = group
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def watch_pods(self) -> None:
        """Lists and watches the node's pods, and starts over whenever the watch ends."""
        api = self._host.api
        path = f"/api/v1/pods?fieldSelector=spec.nodeName={NODE}"
        while True:
            with suppress(ApiError):
                listing = await api.call("GET", path)
                for uid in self.workers.keys() - {pod["metadata"]["uid"] for pod in listing["items"]}:
                    self._on_removed(uid)
                for pod in listing["items"]:
                    self._on_added_or_modified(pod)
                async for event in api.watch(path, listing["metadata"]["resourceVersion"]):
                    if event["type"] == "DELETED":
                        self._on_removed(event["object"]["metadata"]["uid"])
                    else:
                        self._on_added_or_modified(event["object"])
            await asyncio.sleep(1)

    def _on_added_or_modified(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        if uid not in self.workers:
            address = self.addresses.take({worker.sandbox.address for worker in self.workers.values()})
            self.workers[uid] = PodWorker(Sandbox(self._host, pod, address))
            self._tasks[uid] = self._group.create_task(_run_worker(self.workers[uid]))
        self.workers[uid].update(pod)

    def _on_removed(self, uid: str) -> None:
        task = self._tasks.pop(uid, None)
        if task:
            self.workers[uid].force_delete()
            task.add_done_callback(lambda _: self.workers.pop(uid))


async def _run_worker(worker: PodWorker) -> None:
    try:
        await worker.run()
    except Exception:  # One pod's trouble, such as a full disk, must not end the others.
        log.exception("%s/%s is no longer looked after", worker.sandbox.namespace, worker.sandbox.name)


async def _run(layout: ClusterPaths, server: str, gpus: int, owner: str | None) -> bool:
    """Runs the agent until SIGTERM, and returns True, or until the process `owner` has ended, and returns False."""
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    connector = aiohttp.TCPConnector(ssl=admin_tls(layout))
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as group:
        host = Host(Api(server, session), layout, Processes(layout), host_environment(layout))
        agent = Agent(host, group)
        kubelet_port = await serve_logs(layout, agent.workers)
        group.create_task(keep_registered(host.api, agent.addresses, gpus, kubelet_port))
        group.create_task(agent.watch_pods())
        group.create_task(keep_provisioning(host.api, layout.volumes))
        while not terminated.is_set() and (owner is None or live_pid(owner)):
            await asyncio.sleep(0.2)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
    return terminated.is_set()


def main(root: str, server: str, gpus: int | None, owner: str | None) -> None:
    """Runs the agent for the cluster in `root`. `owner` is the identity of a process that the cluster ends with."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    layout = ClusterPaths(Path(root))
    if gpus is None:
        gpus = host_gpus()
    stopped_by_down = asyncio.run(_run(layout, server, gpus, owner))
    if not stopped_by_down:
        log.info("the process that started the cluster is gone; stopping the cluster")
        Processes(layout).stop_all()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

"""The agent's process: registers the node, and runs the pods that are bound to it."""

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
from specfleet_cli.cluster.agent.pod import Pod
from specfleet_cli.cluster.agent.sandbox import Host, Sandbox
from specfleet_cli.cluster.credentials import admin_tls
from specfleet_cli.cluster.layout import Layout
from specfleet_cli.cluster.processes import Processes, live_pid

log = logging.getLogger("agent")


class Agent:
    def __init__(self, host: Host, group: asyncio.TaskGroup) -> None:
        self.addresses = Addresses()
        self.pods: dict[str, Pod] = {}
        """By uid. A pod stays until its processes have ended and the API server has dropped it."""
        self._host, self._group = host, group
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def follow_pods(self) -> None:
        api, bound = self._host.api, f"/api/v1/pods?fieldSelector=spec.nodeName={NODE}"
        while True:
            with suppress(ApiError):
                listing = await api.call("GET", bound)
                for uid in self.pods.keys() - {pod["metadata"]["uid"] for pod in listing["items"]}:
                    self._drop(uid)
                for pod in listing["items"]:
                    self._see(pod)
                async for event in api.watch(f"{bound}&resourceVersion={listing['metadata']['resourceVersion']}"):
                    if event["type"] == "DELETED":
                        self._drop(event["object"]["metadata"]["uid"])
                    else:
                        self._see(event["object"])
            await asyncio.sleep(1)

    def _see(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        if uid not in self.pods:
            address = self.addresses.take({other.sandbox.address for other in self.pods.values()})
            self.pods[uid] = Pod(Sandbox(self._host, pod, address))
            self._tasks[uid] = self._group.create_task(_run_pod(self.pods[uid]))
        self.pods[uid].update(pod)

    def _drop(self, uid: str) -> None:
        if task := self._tasks.pop(uid, None):
            self.pods[uid].vanish()
            task.add_done_callback(lambda _: self.pods.pop(uid))


async def _run_pod(pod: Pod) -> None:
    try:
        await pod.run()
    except Exception:  # one pod's trouble, such as a full disk, must not end the others
        log.exception("%s/%s is no longer looked after", pod.sandbox.namespace, pod.sandbox.name)


async def _run(layout: Layout, server: str, gpus: int, owner: str | None) -> bool:
    """Returns whether `down` ended it. Otherwise, the rest of the cluster is still to be stopped."""
    told = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.set)
    connector = aiohttp.TCPConnector(ssl=admin_tls(layout))
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as group:
        host = Host(Api(server, session), layout, Processes(layout), host_environment(layout))
        agent = Agent(host, group)
        port = await serve_logs(layout, agent.pods)
        group.create_task(keep_registered(host.api, agent.addresses, gpus, port))
        group.create_task(agent.follow_pods())
        while not told.is_set() and (owner is None or live_pid(owner)):
            await asyncio.sleep(0.2)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
    return told.is_set()


def main(root: str, server: str, gpus: int | None, owner: str | None) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    layout = Layout(Path(root))
    if not asyncio.run(_run(layout, server, host_gpus() if gpus is None else gpus, owner)):
        log.info("the process that started the cluster is gone; stopping the cluster")
        Processes(layout).stop_all()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

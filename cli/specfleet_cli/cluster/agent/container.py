"""One container: a process that is started, probed, restarted and stopped."""

import asyncio
import logging
import math
import os
import signal
import subprocess
import time
from pathlib import Path

from specfleet_cli.cluster.agent import vllm_image
from specfleet_cli.cluster.agent.api import ApiError, Json, timestamp
from specfleet_cli.cluster.agent.children import reap, wait_for_exit
from specfleet_cli.cluster.agent.environment import ConfigError, combine, declared_variables, expand
from specfleet_cli.cluster.agent.probes import HandlerRunner
from specfleet_cli.cluster.agent.sandbox import Sandbox
from specfleet_cli.cluster.agent.volumes import mounted_folders, relocate
from specfleet_cli.cluster.paths import tail, write_private
from specfleet_cli.cluster.processes import POD_PREFIX

_FIRST_BACKOFF_S = 2
"""The first restart is immediate. The second waits this long, and each later one twice as long as the last."""
_MAX_BACKOFF_S = 60
_STABLE_AFTER_S = 120
"""A run that lasts this long resets the back-off."""
_MESSAGE_BYTES = 4096
"""The most that a termination message holds of the end of the container's file, as under the kubelet."""
_LOG_MESSAGE_LINES = 80
"""The most lines of the log that a termination message holds when that file is empty."""
_LOG_MESSAGE_BYTES = 2048
"""The most bytes of the log that it holds."""
log = logging.getLogger(__name__)


class Container:
    """Runs a container's command under the pod's restart policy, and keeps its entry of `containerStatuses`."""

    def __init__(self, sandbox: Sandbox, spec: Json) -> None:
        self.name: str = spec["name"]
        self.log = sandbox.host.layout.pod_log(sandbox.namespace, sandbox.name, self.name)
        self.log_offsets: list[int] = []
        """The byte at which each run begins in the log."""
        self.pid: int | None = None
        self.status: Json = {
            "name": self.name,
            "image": spec.get("image", ""),
            "imageID": "",
            "ready": False,
            "started": False,
            "restartCount": 0,
            "state": {"waiting": {"reason": "ContainerCreating"}},
        }
        self._sandbox = sandbox
        self._spec = spec
        self._message_file = sandbox.home / "termination-messages" / self.name

    def set_waiting(self, reason: str, message: str) -> None:
        self._update_status(state={"waiting": {"reason": reason, "message": message}})

    def mark_terminated(self) -> None:
        """Gives a final state to a container whose pod was deleted while it waited, as the kubelet does.

        Without it the pod reaches no final phase, and a Job that waits for one never releases the pod.
        """
        if "terminated" not in self.status["state"]:
            never_ran = {"terminated": {"exitCode": 128 + signal.SIGKILL, "reason": "ContainerStatusUnknown"}}
            self._update_status(state=self.status.get("lastState", never_ran))

    async def run(self) -> None:
        """Runs and restarts the process until the pod is deleted, or its restart policy asks for no further run."""
        sandbox = self._sandbox
        backoff_s = 0
        while prepared := await sandbox.unless_deleted(self._prepare()):
            started_at = time.monotonic()
            terminated = await self._run_once(*prepared)
            if not self._should_restart(terminated["exitCode"]):
                self._update_status(state={"terminated": terminated}, ready=False, started=False)
                return
            self._update_status(lastState={"terminated": terminated}, ready=False, started=False)
            if time.monotonic() - started_at > _STABLE_AFTER_S:
                backoff_s = 0
            if backoff_s:
                self.set_waiting("CrashLoopBackOff", f"back-off {backoff_s}s restarting failed container {self.name}")
                await sandbox.unless_deleted(asyncio.sleep(backoff_s))
                backoff_s = min(_MAX_BACKOFF_S, 2 * backoff_s)
            else:
                self._update_status(state={"waiting": {"reason": "ContainerCreating"}})
                backoff_s = _FIRST_BACKOFF_S

    def _should_restart(self, exit_code: int) -> bool:
        policy = self._sandbox.pod["spec"]["restartPolicy"]
        if self._sandbox.deleted.is_set() or policy == "Never":
            return False
        return policy != "OnFailure" or exit_code != 0

    def _update_status(self, **fields: object) -> None:
        # This makes a new dict, since the pod compares its status with the one that it last reported.
        self.status = self.status | fields
        self._sandbox.status_changed.set()

    async def _prepare(self) -> tuple[list[str], HandlerRunner]:
        """Waits until all that the spec refers to exists. Returns the command line, and the runner of its probes."""
        sandbox = self._sandbox
        spec = self._spec
        while True:
            try:
                declared = await declared_variables(sandbox.host.api, sandbox.pod, spec)
                inherited = await sandbox.prepare_environment(spec)
                if vllm_image.needs_vllm(spec):
                    inherited = vllm_image.image_variables(sandbox.host.layout, inherited)
                folders = await mounted_folders(sandbox, spec)
                break
            except (ConfigError, ApiError) as error:
                self.set_waiting("CreateContainerConfigError", str(error))
                await asyncio.sleep(1)
        write_private(self._message_file, "")
        folders[Path(spec["terminationMessagePath"])] = self._message_file
        env = combine(inherited, declared, sandbox.pod, spec)
        env |= {name: relocate(value, folders) for name, value in declared.items() if env[name] != inherited.get(name)}
        env |= sandbox.fixed_environment
        if vllm_image.needs_vllm(spec):
            env = vllm_image.with_loopback_only(env, sandbox.address)
        named_ports = {port["name"]: port["containerPort"] for port in spec.get("ports", []) if "name" in port}
        argv = [relocate(expand(word, declared), folders) for word in (*spec["command"], *spec.get("args", []))]
        if argv[0] == "specfleet":  # The full path is found even if the pod sets its own PATH.
            argv[0] = str(sandbox.host.layout.pod_launcher)
        cwd = Path(relocate(spec.get("workingDir", ""), folders) or sandbox.home)
        return argv, HandlerRunner(sandbox.address, named_ports, env, cwd)

    async def _run_once(self, argv: list[str], runner: HandlerRunner) -> Json:
        """Runs the process to its end, and returns the container's `terminated` state."""
        sandbox = self._sandbox
        record = f"{POD_PREFIX}{sandbox.uid}-{self.name}"
        self._update_status(restartCount=len(self.log_offsets))
        self.log_offsets.append(self.log.stat().st_size if self.log.exists() else 0)
        running = {"startedAt": timestamp()}
        try:
            child = sandbox.host.processes.spawn(record, argv, env=runner.env, cwd=runner.cwd, log=self.log)
        except (OSError, ValueError) as error:
            return _terminated_state(running, 128, "StartError") | {"message": str(error)}
        self.pid = child.pid
        self._update_status(state={"running": running})
        log.info("%s/%s: started %s as process %d", sandbox.namespace, sandbox.name, self.name, child.pid)
        async with asyncio.TaskGroup() as group:
            supervision = group.create_task(self._supervise(child, runner))
            await wait_for_exit(child)
            supervision.cancel()
        exit_code = reap(child)
        self.pid = None
        sandbox.host.processes.forget(record)
        terminated = _terminated_state(running, exit_code, "Error" if exit_code else "Completed")
        message = self._termination_message(exit_code)
        if message:
            terminated["message"] = message
        return terminated

    def _termination_message(self, exit_code: int) -> str:
        """The end of what the last run wrote to its `terminationMessagePath`, or else of its log if the spec asks."""
        message = tail(self._message_file, lines=_MESSAGE_BYTES, limit_bytes=_MESSAGE_BYTES)
        if not message and exit_code and self._spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            return tail(self.log, _LOG_MESSAGE_LINES, self.log_offsets[-1], _LOG_MESSAGE_BYTES)
        return message

    async def _supervise(self, child: subprocess.Popen[bytes], runner: HandlerRunner) -> None:
        """Probes the process, and ends it when it is unhealthy or its pod is deleted."""
        sandbox = self._sandbox
        started_at = time.monotonic()
        startup_passed = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_readiness(runner, started_at, startup_passed))
            failed_probe = await sandbox.unless_deleted(self._wait_for_failed_probe(runner, started_at, startup_passed))
            kill_at = math.inf
            if failed_probe:
                log.info("%s/%s: %s failed its %s", sandbox.namespace, sandbox.name, self.name, failed_probe)
                pod_grace_s = sandbox.pod["spec"]["terminationGracePeriodSeconds"]
                kill_at = time.monotonic() + self._spec[failed_probe].get("terminationGracePeriodSeconds", pod_grace_s)
            group.create_task(self._stop_gracefully(child, runner))
            # This polls, because a second deletion can bring the pod's deadline forward.
            while time.monotonic() < min(kill_at, sandbox.kill_at):
                await asyncio.sleep(0.1)
            os.kill(child.pid, signal.SIGKILL)

    async def _stop_gracefully(self, child: subprocess.Popen[bytes], runner: HandlerRunner) -> None:
        pre_stop = self._spec.get("lifecycle", {}).get("preStop")
        if pre_stop:
            await runner.succeeds(pre_stop, timeout_s=None)
        os.kill(child.pid, signal.SIGTERM)

    async def _wait_for_failed_probe(
        self, runner: HandlerRunner, started_at: float, startup_passed: asyncio.Event
    ) -> str:
        """Runs the startup probe and then the liveness probe, and returns the name of the one that fails."""
        startup = self._spec.get("startupProbe")
        if startup and not await anext(runner.probe_results(startup, started_at)):
            return "startupProbe"
        self._update_status(started=True, ready="readinessProbe" not in self._spec)
        startup_passed.set()
        liveness = self._spec.get("livenessProbe")
        if liveness:
            async for alive in runner.probe_results(liveness, started_at):
                if not alive:
                    return "livenessProbe"
        return await asyncio.Future[str]()  # Without a liveness probe nothing can fail, so this waits for ever.

    async def _follow_readiness(self, runner: HandlerRunner, started_at: float, startup_passed: asyncio.Event) -> None:
        readiness = self._spec.get("readinessProbe")
        if readiness:
            await startup_passed.wait()
            async for ready in runner.probe_results(readiness, started_at):
                self._update_status(ready=ready)


def _terminated_state(running: Json, exit_code: int, reason: str) -> Json:
    return {**running, "finishedAt": timestamp(), "exitCode": exit_code, "reason": reason}

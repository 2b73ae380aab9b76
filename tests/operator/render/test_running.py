"""The rendered engine container really runs, as OpenShift would run it on an IPv6 cluster."""

import pwd
import re
import subprocess
import sys

import aiohttp
import pytest

from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import CONTROL_TOKEN_ENV, HOST_ENV
from specfleet_cli.cluster.agent.environment import expand
from specfleet_operator.observe.scrape import Scraper
from specfleet_operator.observe.snapshot import Pod
from specfleet_operator.runtimes.control import ControlClient
from tests.support.deployment import on_cpu
from tests.support.rendering import children
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.full]

USER_ID = 1000680000


async def test_an_engine_serves_as_a_user_with_no_name_and_the_operator_reaches_it_over_ipv6(tiny, tmp_path):
    assert USER_ID not in {user.pw_uid for user in pwd.getpwall()}
    made = children(**on_cpu(tiny.target, tiny.draft))
    (container,) = made["Deployment"]["spec"]["template"]["spec"]["containers"]
    env = {CONTROL_TOKEN_ENV: "token", HOST_ENV: "::1", "HF_HUB_OFFLINE": "1"}
    for variable in container["env"]:
        if "value" in variable:
            env[variable["name"]] = variable["value"].replace("/scratch", str(tmp_path))
        elif "configMapKeyRef" in variable["valueFrom"]:
            env[variable["name"]] = made["ConfigMap"]["data"][variable["valueFrom"]["configMapKeyRef"]["key"]]
    args = [re.sub(r"port=\d+$", "port=0", expand(arg, env)) for arg in container["args"]]
    as_user = ["unshare", "--user", f"--map-user={USER_ID}", "--map-group=0"]
    command = [*as_user, sys.executable, "-m", "specfleet_cli", *container["command"][1:], *args]

    log = tmp_path / "log"
    with log.open("w") as output, subprocess.Popen(command, env=env, stdout=output, stderr=output) as process:
        try:
            eventually(lambda: "ready on" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            http_port, control_port = re.search(
                r"listening on \S+:(\d+) \S+ control=\S+:(\d+);", log.read_text()
            ).groups()
            policy = Policy(Mode.FIXED, 2)
            assert await ControlClient(60, int(control_port)).set_policy("::1", "token", policy) is None
            async with aiohttp.ClientSession() as session:
                request = {"model": "chat", "prompt": "Once", "max_tokens": 8, "ignore_eos": True}
                async with session.post(f"http://[::1]:{http_port}/v1/completions", json=request) as reply:
                    assert (await reply.json())["usage"]["completion_tokens"] == 8
                (scraped,) = await Scraper(session, 60, port=int(http_port)).scrape([Pod("a", ip="::1")])
            assert scraped.reading.policy == policy
        finally:
            process.kill()

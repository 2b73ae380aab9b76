"""A vLLM pod with no model, whose page is a recorded one in which the plugin's counts grow.

It takes the path of a file that holds its draft's acceptance rate, and then the arguments of the container.
"""

import os
import re
import sys
from pathlib import Path

from aiohttp import web

from specfleet_api import metrics
from specfleet_api.policy import POLICY_ENV, Policy
from specfleet_api.settings import HOST_ENV, HTTP_PORT

RECORDED = (Path(__file__).parents[1] / "fixtures/vllm/draft-idle.prom").read_text()
TRIALS_PER_SCRAPE = 40


def make_environment(folder, acceptance_file):
    """Makes a folder that a local cluster takes for a virtual environment with vLLM."""
    (folder / "bin").mkdir(parents=True)
    for name in ("python3", "vllm"):
        script = folder / "bin" / name
        script.write_text(f'#!/bin/sh\nexec env -u PYTHONPATH {sys.executable} -P {__file__} {acceptance_file} "$@"\n')
        script.chmod(0o755)
    return folder


class StandInVllm:
    def __init__(self, acceptance_file, has_draft):
        self.acceptance_file = acceptance_file
        self.has_draft = has_draft
        self.policy = Policy.from_json(os.environ[POLICY_ENV])
        self.counts = dict.fromkeys((metrics.TRIALS, metrics.HITS, metrics.DECODE_SECONDS, metrics.PLAIN_SECONDS), 0)

    async def healthy(self, request):
        return web.Response()

    async def set_policy(self, request):
        assert self.has_draft
        self.policy = Policy.from_json(await request.text())
        return web.Response(status=204)

    async def metrics_page(self, request):
        if self.has_draft and (self.policy.k or self.policy.probe):
            self.counts[metrics.TRIALS] += TRIALS_PER_SCRAPE
            self.counts[metrics.HITS] += TRIALS_PER_SCRAPE * float(self.acceptance_file.read_text())
        labels = ("mode", "k", "probe", "lookup")
        policy = ",".join(f'{name}="{str(getattr(self.policy, name)).lower()}"' for name in labels)
        series = self.counts | {f"{metrics.POLICY}{{{policy}}}": 1}
        replaced = [*self.counts, metrics.POLICY, *([] if self.has_draft else [metrics.DRAFT, metrics.LEVEL_COST])]
        page = re.sub(rf"(?m)^({'|'.join(replaced)}).*\n", "", RECORDED)
        return web.Response(text=page + "".join(f"{name} {value}\n" for name, value in series.items()))


if __name__ == "__main__":
    server = StandInVllm(Path(sys.argv[1]), any(argument.startswith("--speculative-config") for argument in sys.argv))
    app = web.Application()
    app.router.add_get("/livez", server.healthy)
    app.router.add_get("/health", server.healthy)
    app.router.add_get("/metrics", server.metrics_page)
    app.router.add_put("/specfleet/policy", server.set_policy)
    web.run_app(app, host=os.environ[HOST_ENV], port=HTTP_PORT, access_log=None)

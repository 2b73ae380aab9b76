"""A `specfleet draft` process on free loopback ports."""

from specfleet_api.settings import CONTROL_TOKEN_ENV
from tests.support.gateway import Beside
from tests.support.server import TOKEN


def draft_worker(root, model, *flags):
    flags = ["--device=cpu", "--dtype=float32", "--kv-size=16Mi", "--threads=1", *flags]
    return Beside(root, model, "draft", *flags, "--", model, env={CONTROL_TOKEN_ENV: TOKEN})

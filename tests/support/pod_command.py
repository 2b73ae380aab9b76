"""What `specfleet` runs in the pods of a test cluster: the real command, with engines that leave the cores free.

A tiny model steps in under a millisecond, so any steady traffic would keep every core busy for as long as a test waits
for the operator. These engines pause before each step instead, so replies stay in flight as long as a real model's
do, at little cost. The pause lies outside the step, and so outside the costs that the engine measures.

A pod whose model is `STAND_IN_MODEL` runs no engine, but tests/support/stand_in_engine.py.
"""

import gc
import importlib
import runpy
import sys
import time
from pathlib import Path

COMMAND = (sys.executable, "-P", __file__)
STAND_IN_MODEL = "stand-in/engine"
STEP_PAUSE_S = 0.01


def import_engine():
    """Imports the engine out of the garbage collector's sight. Scanning torch takes a quarter of a start's time."""
    gc.disable()
    importlib.import_module("specfleet_engine.core.engine")
    gc.freeze()
    gc.enable()


def pause_before_each_step():
    from specfleet_engine.core.engine import Engine

    step = Engine.step

    def paced_step(self):
        time.sleep(STEP_PAUSE_S)
        return step(self)

    Engine.step = paced_step


def main():
    subcommand = sys.argv[1]
    if subcommand == "serve" and STAND_IN_MODEL in sys.argv:
        runpy.run_path(str(Path(__file__).with_name("stand_in_engine.py")), run_name="__main__")
        return
    if subcommand in ("serve", "draft"):
        import_engine()
        sys.argv.insert(2, "--threads=1")  # On tiny tensors, threads only wait for each other.
    if subcommand == "serve":
        pause_before_each_step()
    from specfleet_cli.main import app

    app(prog_name="specfleet")


if __name__ == "__main__":
    main()

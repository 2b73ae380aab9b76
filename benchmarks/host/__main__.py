"""Prints the host's time in a step, and how busy that leaves the device, without and with streaming."""

import argparse
import gc
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.host import steps, streaming
from benchmarks.host.rig import Rig

_SECTIONS = {"steps": steps.report, "streaming": streaming.report}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="measure on this machine's GPU, in place of a modelled H100")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32, 128, 256])
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--reply-tokens", type=int, default=400)
    parser.add_argument("--only", choices=_SECTIONS, nargs="+", default=list(_SECTIONS))
    options = parser.parse_args()
    make = Rig.on_gpu if options.gpu else Rig.modelled
    title = f"measured on {torch.cuda.get_device_name()}" if options.gpu else "predicted for an H100 but for the host's"
    with TemporaryDirectory() as folder:
        rig = make(Path(folder), prompt_tokens=options.prompt_tokens, reply_tokens=options.reply_tokens)
        rig.warm_up()
        for section in options.only:
            _SECTIONS[section](rig, options.requests, title)
    gc.unfreeze()  # or Triton lists the frozen objects as leaks


if __name__ == "__main__":
    main()

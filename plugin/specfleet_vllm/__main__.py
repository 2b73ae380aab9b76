"""`python3 -m specfleet_vllm MODEL FLAGS...`"""

import runpy

if __name__ == "__main__":
    # A spawned process imports its parent's main module, unless that is a package's `__main__`. vLLM's must import
    # the launcher, which makes them report their errors.
    runpy.run_module("specfleet_vllm.launcher", run_name="__main__", alter_sys=True)

"""Has each worker make the repair in `cpu_lora.py`, on a server that does not use `worker.py`."""

from specfleet_vllm import cpu_lora


class WorkerExtension:
    """The value of `--worker-extension-cls`. vLLM imports its module in every worker, which is all that is needed."""


cpu_lora.repair()

"""The metrics that each kind of process exports."""

from specfleet_api import metrics

NAMES = {name for constant, name in vars(metrics).items() if constant.isupper() and isinstance(name, str)}
ENDPOINTS = {name for name in NAMES if name.startswith("specfleet_endpoint_")}
GATEWAYS = {name for name in NAMES if name.startswith("specfleet_gateway_")}
ONLY_VLLM = {metrics.PLUGIN, metrics.ADMISSION_REJECTIONS}
WORKERS = {name for name in NAMES if name.startswith("specfleet_draft_worker_")}

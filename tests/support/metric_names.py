"""The metrics that each kind of process exports."""

from specfleet_api import metrics

NAMES = {name for constant, name in vars(metrics).items() if constant.isupper() and isinstance(name, str)}
GATEWAYS, WORKERS = (
    {name for name in NAMES if name.startswith(f"specfleet_{kind}_")} for kind in ("gateway", "draft_worker")
)

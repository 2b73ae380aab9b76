"""A gateway with limits and timers that no flag sets: `python -P tuned_gateway.py JSON gateway --engine=ADDRESS...`.

The JSON object holds fields of `GatewayOptions`. The gateway listens on free loopback ports.
"""

import asyncio
import json
import sys

from specfleet_api.settings import GatewaySettings
from specfleet_gateway.router.load_balancer import PrefixAwareBalancer
from specfleet_gateway.router.main import GatewayOptions, serve
from specfleet_gateway.router.replica import ReplicaTimeouts

if __name__ == "__main__":
    tuning = json.loads(sys.argv[1])
    tuning["replica_timeouts"] = ReplicaTimeouts(**tuning.get("replica_timeouts", {}))
    engines = [flag.removeprefix("--engine=") for flag in sys.argv if flag.startswith("--engine=")]
    options = GatewayOptions(model="", aliases=(), host="127.0.0.1", port=0, grpc_port=0, engines=engines, **tuning)
    asyncio.run(serve(GatewaySettings(), options, PrefixAwareBalancer()))

"""The runtimes, by their name in the resource."""

from collections.abc import Mapping

from specfleet_api.resource import RuntimeName
from specfleet_operator.runtimes.base import Runtime
from specfleet_operator.runtimes.specfleet import Specfleet
from specfleet_operator.runtimes.vllm import Vllm

RUNTIMES: Mapping[RuntimeName, Runtime] = {RuntimeName.SPECFLEET: Specfleet(), RuntimeName.VLLM: Vllm()}

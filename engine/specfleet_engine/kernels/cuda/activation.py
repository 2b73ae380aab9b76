"""The activation of a gated MLP, for the kernels that fuse it."""

import math

import triton
import triton.language as tl

from specfleet_engine.kernels.interface import Activation


def activation_arguments(activation: Activation) -> dict[str, float]:
    """The keyword arguments that describe an activation to a kernel, which hands them on to `activate`."""
    limit = 0.0 if activation.limit == math.inf else activation.limit
    return {"SLOPE": activation.slope, "CUBIC": activation.cubic, "LIMIT": limit, "UP_OFFSET": activation.up_offset}


@triton.jit
def activate(
    gate: tl.tensor,
    up: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> tl.tensor:
    """Implements `Activation` in float32. A limit of 0 stands for none."""
    if LIMIT > 0:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    if UP_OFFSET != 0:
        up += UP_OFFSET
    argument = SLOPE * gate
    if CUBIC != 0:
        argument += CUBIC * gate * gate * gate
    return gate * (tl.sigmoid(argument) * up)

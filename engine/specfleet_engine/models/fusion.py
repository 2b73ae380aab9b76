"""The tap that feeds EAGLE-3 and DFlash from the target's pass."""

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.head_weights import HeadWeights
from specfleet_engine.kernels.interface import Kernels, Ops, Rows
from specfleet_engine.models.head_config import FusedHeadConfig


class FusingTap:
    """Runs inside the target's pass, and projects the inputs of the tapped layers to one state for each token."""

    def __init__(self, config: FusedHeadConfig, weights: HeadWeights, kernels: Kernels, max_rows: int) -> None:
        def read_norm(module: str, size: int) -> torch.Tensor:
            return weights.read(f"{module}.weight", size).to(kernels.device, torch.float32)

        fusion = config.fusion
        hidden = config.layer.hidden
        self._epsilon = config.layer.epsilon
        self._inputs = torch.zeros(max_rows, fusion.width, dtype=weights.dtype, device=kernels.device)
        self._inputs_by_layer = dict(zip(fusion.taps, self._inputs.split(fusion.target_hidden, dim=1), strict=True))
        self._norms_by_layer = {
            tap: read_norm(f"fc_norm.{place}", fusion.target_hidden)
            for place, tap in enumerate(fusion.taps if fusion.norm_each else ())
        }
        self._joint_norm = read_norm("input_norm", fusion.width) if fusion.norm_all else None
        module = weights.find_module("fc", "context_proj")
        if f"{module}.bias" in weights:
            raise StartupError(f"a head with {module}.bias is not supported")
        # This matrix is never int8, because its inputs need not be normalised, and a few of them are then huge.
        self._projection = kernels.pack(weights.read(f"{module}.weight", hidden, fusion.width), int8=False)
        self.states = self._inputs.new_zeros(max_rows, hidden)

    def layer_input(self, ops: Ops[Rows], index: int, x: Rows) -> None:
        if index in self._norms_by_layer:
            x = ops.norm(x, self._norms_by_layer[index], self._epsilon)
        if index in self._inputs_by_layer:
            ops.save(x, self._inputs_by_layer[index])
        if index == max(self._inputs_by_layer):
            joined = ops.load(self._inputs)  # [tokens, taps * the target's hidden]
            if self._joint_norm is not None:
                joined = ops.norm(joined, self._joint_norm, self._epsilon)
            ops.save(ops.linear(joined, self._projection), self.states)

    def output(self, ops: Ops[Rows], x: Rows) -> None:
        pass

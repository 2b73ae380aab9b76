"""The decoder layers of EAGLE-3 and DFlash heads."""

from dataclasses import replace

from specfleet_engine.checkpoint.head_weights import HeadWeights
from specfleet_engine.kernels.interface import Kernels, Ops, Rows
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.layers import LayerLoader


class HeadLayer:
    """A Llama layer, with Qwen3's norms on the heads and with attention biases if the checkpoint has them."""

    def __init__(
        self,
        config: ModelConfig,
        weights: HeadWeights,
        kernels: Kernels,
        *,
        int8: bool,
        module: str,
        index: int,
        qkv_inputs: int | None = None,
    ) -> None:
        """`qkv_inputs` is the width of the attention's input, if that is not the hidden size."""
        loader = LayerLoader(config, weights, kernels, int8=int8)
        qkv_loader = LayerLoader(replace(config, hidden=qkv_inputs or config.hidden), weights, kernels, int8=int8)
        attention = f"{module}.self_attn"
        self._index = index
        self._is_last = index == config.layers - 1
        self._epsilon = config.epsilon
        self.input_norm = loader.norm(f"{module}.input_layernorm", config.hidden)
        self.qkv = qkv_loader.qkv(attention)
        self._output = loader.attention_output(attention)
        self._mlp_norm = loader.norm(f"{module}.post_attention_layernorm", config.hidden)
        self._gate_up, self._down = loader.dense_mlp(f"{module}.mlp")
        self._head_norms = loader.head_norms(attention) if f"{attention}.q_norm.weight" in weights else None
        self._qkv_bias = loader.qkv_bias(attention) if f"{attention}.q_proj.bias" in weights else None
        output_bias = f"{attention}.o_proj.bias"
        self._output_bias = loader.floats(output_bias, config.hidden) if output_bias in weights else None

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        """Maps [tokens, hidden] to the same, or in the last layer to [logit_rows, hidden]."""
        return self.run_on(ops, ops.norm(x, self.input_norm, self._epsilon), residual=x)

    def run_on(self, ops: Ops[Rows], attention_input: Rows, residual: Rows) -> Rows:
        """Runs the layer from behind its first norm."""
        attended = ops.attend(self._project(ops, attention_input), self._index)
        if self._is_last:
            attended = ops.select_logit_rows(attended)
            residual = ops.select_logit_rows(residual)
        if self._output_bias is not None:
            residual = ops.add_bias(residual, self._output_bias)
        x = ops.linear(attended, self._output, add_to=residual)
        return ops.linear(ops.swiglu(ops.norm(x, self._mlp_norm, self._epsilon), self._gate_up), self._down, add_to=x)

    def store_kv(self, ops: Ops[Rows], attention_input: Rows) -> None:
        """Writes the keys and values of these rows, and computes nothing more."""
        ops.store_kv(self._project(ops, attention_input), self._index)

    def _project(self, ops: Ops[Rows], attention_input: Rows) -> Rows:
        qkv = ops.linear(attention_input, self.qkv)  # [tokens, (heads + 2 * kv_heads) * head_dim]
        if self._qkv_bias is not None:  # Attention could add it, but only after the heads' norms.
            qkv = ops.add_bias(qkv, self._qkv_bias)
        return qkv if self._head_norms is None else ops.norm_heads(qkv, self._head_norms, self._epsilon)

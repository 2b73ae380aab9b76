"""Lets official vLLM run its GPU model runner and its asynchronous scheduler on a CPU. It runs in vLLM's environment.

vLLM's own CPU worker already wraps that runner, and stands in for streams, events and pinned memory. The runner's
kernels run in Triton's interpreter. The two kernels of attention would take minutes there, so PyTorch does their work,
from the metadata that vLLM's Triton back end builds. No CUDA graph is captured.
"""

import torch
import vllm.v1.worker.cpu_worker  # noqa: F401
from triton.runtime import interpreter
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.sample.ops import topk_topp_sampler

OPTIONS = {"compilation_config": {"custom_ops": ["none"]}, "kernel_config": {"enable_jit_warmup": False}}
"""For `vllm.LLM`: PyTorch's own norms and activations, and no kernel compiled ahead."""


def install():
    update_config = CpuPlatform.check_and_update_config

    def keep_async_scheduling(vllm_config):
        as_on_a_gpu = vllm_config.scheduler_config.async_scheduling
        update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = as_on_a_gpu

    CpuPlatform.check_and_update_config = staticmethod(keep_async_scheduling)
    CpuPlatform.get_attn_backend_cls = staticmethod(lambda *_, **__: AttentionBackendEnum.TRITON_ATTN.get_path())
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
    triton_attn.triton_reshape_and_cache_flash = _write_kv
    triton_attn.unified_attention = _attend

    splat = interpreter.InterpreterBuilder.create_splat

    def splat_keeping_booleans(builder, block_type, scalar):
        """The interpreter makes integers of a broadcast comparison, and then refuses them as a mask."""
        block = splat(builder, block_type, scalar)
        return interpreter.TensorHandle(block.data != 0, block.dtype) if scalar.data.dtype == bool else block

    interpreter.InterpreterBuilder.create_splat = splat_keeping_booleans


def _write_kv(key, value, key_cache, value_cache, slots, *_):
    """Each cache is [blocks, block_size, kv_heads, head_dim]. A negative slot is padding."""
    [rows] = torch.where(slots >= 0)
    places = torch.unravel_index(slots[rows], key_cache.shape[:2])
    key_cache[places] = key[rows]
    value_cache[places] = value[rows]


def _attend(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, window_size, **_):
    for row, length in enumerate(seqused_k.tolist()):
        queries = slice(*cu_seqlens_q[row : row + 2].tolist())
        keys, values = (cache[block_table[row]].flatten(0, 1)[:length].transpose(0, 1) for cache in (k, v))
        distance = torch.arange(length - len(q[queries]), length)[:, None] - torch.arange(length)  # [queries, keys]
        visible = (distance >= 0) & (distance <= (length if window_size[0] < 0 else window_size[0]))
        out[queries] = torch.nn.functional.scaled_dot_product_attention(
            q[queries].transpose(0, 1), keys, values, visible, scale=softmax_scale, enable_gqa=True
        ).transpose(0, 1)

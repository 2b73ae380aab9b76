"""Records the launches of whole passes on the meta device, and compiles each for a GPU that need not be there.

Run it as a program, since Triton cannot compile in a process that interprets. It prints a JSON line for each kernel.
Its arguments are the compute capability, and `kernels` or `variants`.
"""

import json
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.shapes import RandomWeights, save_shape
from specfleet_api.settings import KvDtype
from specfleet_engine.kernels.cuda import matmul, sampling
from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.quantised import to_compact
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.models.kv_sizes import kv_cache, kv_layout
from specfleet_engine.models.registry import load_model
from tests.support.kernels import MetaProcessGroup
from tests.support.quantised_weights import FORMS, random_quantised

META = torch.device("meta")
GPUS = {80: (108, 163 << 10), 89: (142, 99 << 10), 90: (132, 227 << 10), 100: (148, 227 << 10)}
"""Maps a compute capability to its multiprocessors and a block's shared memory: A100, L40S, H100 and B200."""
_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "int8": "i8", "uint8": "u8"}
_TYPES |= {"int32": "i32", "int64": "i64"}


@dataclass(frozen=True)
class LaunchRecorder(DeviceInfo):
    """Records each launch and its arguments, and runs nothing."""

    launches: list = field(default_factory=list)

    def run(self, kernel, grid, args, constants):
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | constants
        assert all(value.is_meta for value in arguments.values() if isinstance(value, torch.Tensor))
        self.launches.append((kernel, arguments))


def record(
    capability,
    config,
    dtype=torch.bfloat16,
    int8=False,
    kind=KvDtype.AUTO,
    max_tokens=2048,
    return_attention_scores=False,
    process_group=None,
    lora_slots=0,
):
    """Returns the launches of every graph shape of a model, and of the sampler."""
    device_info = LaunchRecorder(META, capability, *GPUS[capability])
    kernels = CudaKernels(device_info, max_tokens, config.vocabulary)
    model = load_model(config, RandomWeights(dtype, META), kernels, int8=int8, process_group=process_group)
    if lora_slots:
        model.enable_lora(lora_slots, max_rank=64)
    layout = kv_layout(model.config, dtype, kind, max_len=64)
    memory = kernels.allocate(16 * layout.token_bytes)[None]
    cache = kv_cache(model.config, memory, dtype, 16, 64, kind, return_attention_scores=return_attention_scores)
    program = kernels.compile(model, replace(cache, chosen_layout=layout), max_tokens)
    for shape in program.shapes:
        program.run_graph_body(shape)
        program.compute_logits(shape.rows)
    metadata = device_info.empty(64, dtype=torch.int64)
    sampler = sampling.Sampler(device_info, 1, config.vocabulary)
    for width in (1, 4):
        sampler(
            device_info.empty(1, config.vocabulary), metadata, config.vocabulary, width, truncate=True, records=metadata
        )
    return device_info.launches


def record_products(capability):
    """Returns the launches of matrix products on weights that are quantised in groups."""
    device_info = LaunchRecorder(META, capability, *GPUS[capability])
    for form in ("int4", "int4 with zeros, in order", "levels", "fp8 in groups"):
        matrix = to_compact(random_quantised(128, 768, **FORMS[form])[0], META)
        for rows in (1, 128):
            matmul.swiglu(device_info, device_info.empty(rows, 768, dtype=torch.bfloat16), matrix)
    return device_info.launches


def source(kernel, arguments):
    """A kernel's source, specialised as a launch would: a pointer or a number that 16 divides is marked so."""
    signature = {}
    constants = {}
    attributes = {}
    for index, parameter in enumerate(kernel.params):
        name = parameter.name
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[name] = "constexpr"
            constants[name] = value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[name] = "*" + _TYPES[str(value.dtype).removeprefix("torch.")] if is_tensor else "i32"
        if (
            not parameter.do_not_specialize
            and (value.storage_offset() * value.itemsize if is_tensor else value) % 16 == 0
        ):
            attributes[index,] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, constants, attributes)


def compile_all(capability, launches):
    seen = set()
    for kernel, arguments in launches:
        options = {name: value for name, value in arguments.items() if name not in kernel.arg_names}
        code = source(kernel, arguments)
        if (key := (code.hash(), str(options))) not in seen:
            seen.add(key)
            yield code, options, triton.compile(code, GPUTarget("cuda", capability, 32), options)


def shape(name):
    with TemporaryDirectory() as folder:
        return read_config(save_shape(Path(folder), name, num_hidden_layers=1))


def record_each_kernel(capability):
    """Returns few launches, among which is every kernel."""
    large = shape("8B")
    launches = record(capability, large, max_tokens=128)
    launches += record(capability, large, kind=KvDtype.FP8, max_tokens=32, return_attention_scores=True)
    launches += record(capability, large, max_tokens=1, lora_slots=4)
    for name in ("30B-A3B", "gpt-oss-20B", "olmo-7B"):
        launches += record(capability, shape(name), max_tokens=1)
    return launches


def record_each_variant(capability):
    """Returns the launches of every format, dtype and family, at every size."""
    large, mixtral, phi = map(shape, ("8B", "8x7B", "phi-3-mini"))
    launches = [launch for kind in KvDtype for launch in record(capability, large, kind=kind)]
    launches += record(capability, shape("1B"), torch.float16, int8=True)
    launches += record(capability, large, torch.float32, max_tokens=64)
    launches += record(capability, replace(large, head_dim=256, heads=16), max_tokens=64)
    launches += record(capability, replace(large, qkv_bias=True, window=48), max_tokens=1)
    (full,) = large.attention
    half_sliding = replace(large, layers=2).with_attention([full._replace(window=8), full])
    launches += record(capability, half_sliding, max_tokens=1)
    launches += record(capability, shape("70B"), process_group=MetaProcessGroup(8))
    launches += record(capability, mixtral, max_tokens=128)
    launches += record(capability, mixtral, torch.float32, max_tokens=1)
    launches += record(capability, shape("30B-A3B"), int8=True, max_tokens=1)
    launches += record(capability, shape("gemma-27B"), max_tokens=1)
    launches += record(capability, phi, max_tokens=1)
    launches += record(capability, phi, kind=KvDtype.FP4, max_tokens=1)
    launches += record(capability, large, max_tokens=160, lora_slots=4)
    return launches + record_products(capability)


def main(capability, scope):
    launches = record_each_kernel(capability)
    if scope == "variants":
        launches += record_each_variant(capability)
    for code, _, compiled in compile_all(capability, launches):
        matrix_units = any(word in compiled.asm["ptx"] for word in ("mma.sync", "wgmma.mma", "tcgen05.mma"))
        facts = {"shared": compiled.metadata.shared, "tensor_cores": matrix_units, "cubin": len(compiled.asm["cubin"])}
        print(json.dumps({"name": code.name, "types": list(code.signature.values()), **facts}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

"""Has each format's own library write the files in tests/fixtures/checkpoints. The tests need only those files.

    pip install --no-deps --only-binary :all: --target LIBS accelerate auto-gptq autoawq bitsandbytes \\
        compressed-tensors loguru
    PYTHONPATH=LIBS python -m tests.support.write_checkpoints

A file holds three packed matrices, and `<name>.expected`: the library's own product of each with `probe`.
Its metadata hold the `quantization_config`, and the library's version.
"""

import json
import sys
from functools import partial
from importlib import import_module, metadata, util
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from transformers import BitsAndBytesConfig

from tests.support.paths import FIXTURES

WRITTEN = FIXTURES / "checkpoints"
HIDDEN = 32
INNER = 96
SHAPES = {"square": (HIDDEN, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}


def probe(inputs):
    """Returns an input vector of this length, with no two values alike."""
    return torch.arange(1, inputs + 1).float().square().sin()


def _linears():
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(i, o, bias=False) for name, (o, i) in SHAPES.items()})
    return model.requires_grad_(False)


def _inside(module):
    """Imports a module without the packages above it, which need a GPU or an older transformers."""
    parts = module.split(".")
    for depth in range(1, len(parts)):
        if (name := ".".join(parts[:depth])) not in sys.modules:
            sys.modules[name] = util.module_from_spec(util.find_spec(name))
    return import_module(module)


def _gptq_ranges(weight, groups, bits, sym):
    """Returns a scale and a zero point for each output and group, and rounds `weight` to them in place."""
    finder = _inside("auto_gptq.quantization.quantizer").Quantizer()
    found = []
    finder.configure(bits, perchannel=True, sym=sym)
    for group in range(groups.max() + 1):
        finder.find_params(weight[:, groups == group], weight=True)
        weight[:, groups == group] = finder.quantize(weight[:, groups == group])
        found.append((finder.scale.half().float(), finder.zero))
    return (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))


def awq():
    matrices = []
    for name, linear in _linears().items():
        scales, zeros = _gptq_ranges(linear.weight, torch.arange(linear.in_features) // 32, 4, sym=False)
        packer = _inside("awq.modules.linear.gemm")
        packed = packer.WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T.contiguous(), zeros.T.contiguous())
        values = packer.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32)
        matrices.append((name, packed.state_dict(), probe(linear.in_features) @ values))
    return {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}, matrices


def gptq(bits, group_size, sym, desc_act=False):
    matrices = []
    for name, linear in _linears().items():
        outputs, inputs = linear.weight.shape
        packed = _inside("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
            bits, group_size, inputs, outputs, False
        )
        groups = packed.g_idx[torch.randperm(inputs)] if desc_act else packed.g_idx
        packed.pack(linear, *_gptq_ranges(linear.weight, groups, bits, sym), groups)
        matrices.append((name, packed.state_dict() | {"scales": packed.scales.half()}, packed(probe(inputs))))
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}, matrices


def compressed(layout, activations=None, **weights):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = _linears()
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = quantization.QuantizationConfig(config_groups={"group_0": group})
    quantization.apply_quantization_config(model, config)
    for linear in model.values():
        rows, groups = (*linear.weight_scale.shape, 1)[:2]
        blocks = linear.weight.view(rows, linear.out_features // rows, groups, -1)
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), linear.quantization_scheme.weights)
        for key, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if (place := getattr(linear, key, None)) is not None:
                place.data = value.view_as(place).to(place.dtype)
    compressor = ModelCompressor.from_pretrained_model(model, layout)
    compressor.compress_model(model)
    with TemporaryDirectory() as folder:
        compressor.update_config(folder)
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    stored = {
        name: {key: value.clone() for key, value in linear.state_dict().items()} for name, linear in model.items()
    }
    compressor.decompress_model(model)
    return settings, [(name, stored[name], one.weight @ probe(one.in_features)) for name, one in model.items()]


def bnb(kind, double):
    import bitsandbytes

    matrices = []
    for name, linear in _linears().items():
        packed = bitsandbytes.nn.Linear4bit(*linear.weight.shape[::-1], False, None, double, kind)
        packed.load_state_dict(linear.state_dict())
        packed.to("cpu")
        values = bitsandbytes.functional.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
        matrices.append((name, packed.state_dict(), values @ probe(linear.in_features)))
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double
    ).to_dict(), matrices


_packed = partial(compressed, "pack-quantized")
_fp8 = partial(compressed, "float-quantized", num_bits=8, type="float")
_BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
CASES = {
    "awq": ("autoawq", awq),
    "gptq-4": ("auto-gptq", partial(gptq, 4, 32, sym=True)),
    "gptq-4-ordered-ragged": ("auto-gptq", partial(gptq, 4, 64, sym=False, desc_act=True)),
    "gptq-4-groups-of-16": ("auto-gptq", partial(gptq, 4, 16, sym=False)),
    "gptq-8-rows": ("auto-gptq", partial(gptq, 8, -1, sym=False)),
    "packed-4": ("compressed-tensors", partial(_packed, num_bits=4, group_size=32, symmetric=False)),
    "packed-8": ("compressed-tensors", partial(_packed, num_bits=8, group_size=32)),
    "int-8": ("compressed-tensors", partial(compressed, "int-quantized", _BY_TOKEN, num_bits=8, strategy="channel")),
    "fp8-tensor": ("compressed-tensors", partial(_fp8, strategy="tensor")),
    "fp8-block": ("compressed-tensors", partial(_fp8, strategy="block", block_structure=[16, 32])),
    "nf4-double": ("bitsandbytes", partial(bnb, "nf4", double=True)),
    "fp4": ("bitsandbytes", partial(bnb, "fp4", double=False)),
}


def main():
    for case, (library, write) in CASES.items():
        settings, matrices = write()
        tensors = {
            f"{name}.{key}": value.contiguous().clone()
            for name, stored, expected in matrices
            for key, value in (stored | {"expected": expected.float()}).items()
        }
        notes = {"quantization_config": json.dumps(settings), "library": f"{library} {metadata.version(library)}"}
        save_file(tensors, WRITTEN / f"{case}.safetensors", notes)


if __name__ == "__main__":
    main()

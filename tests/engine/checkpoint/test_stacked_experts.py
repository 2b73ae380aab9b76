"""gpt-oss's experts, plain and in MXFP4, against the decoder of transformers."""

import pytest
import torch
from torch.nn import functional
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.quantization.registry import find_format
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.kernels.quantised import take_rows, take_shard
from tests.support.checkpoints import save
from tests.support.kernels import BACKENDS, Rig
from tests.support.mxfp4 import MXFP4, random_mxfp4

NAME = "model.layers.0.mlp.experts.gate_up_proj"
SHAPE = {"experts": 3, "outputs": 64, "inputs": 96}


def open_stack(folder, blocks, scales, config=MXFP4):
    tensors = {f"{NAME}_blocks": blocks, f"{NAME}_scales": scales}
    return Weights(save(folder, tensors, model_type="gpt_oss", quantization_config=config), torch.float32)


def dequantised(blocks, scales):
    """Returns [experts, inputs, outputs], as a plain checkpoint has them."""
    return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def values(weight):
    return weight if isinstance(weight, torch.Tensor) else weight.values()


@pytest.mark.parametrize("quantised", [True, False])
def test_an_expert_its_interleaved_halves_and_its_shards_are_exact(tmp_path, quantised):
    blocks, scales = random_mxfp4(**SHAPE)
    plain = dequantised(blocks, scales)
    weights = open_stack(tmp_path, blocks, scales) if quantised else Weights(save(tmp_path, {NAME: plain}), plain.dtype)
    for expert, expected in enumerate(plain.mT):
        weight = weights.read_expert(NAME, expert, **SHAPE)
        assert isinstance(weight, torch.Tensor) is not quantised
        assert torch.equal(values(weight), expected)
        for rows in (slice(0, None, 2), slice(1, None, 2), slice(16, 48)):
            assert torch.equal(values(take_rows(weight, rows)), expected[rows])
        for axis, start, size in [(0, 32, 64), (0, 96, 32), (1, 32, 32), (1, 64, 64), (1, 128, 64)]:
            padded = functional.pad(expected, (0, 128) if axis else (0, 0, 0, 128))
            assert torch.equal(values(take_shard(weight, axis, start, size)), padded.narrow(axis, start, size))


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_back_end_holds_mxfp4_in_4_bits_and_loses_nothing(tiny, tmp_path, backend):
    blocks, scales = random_mxfp4(**SHAPE)
    scales[0, :2] = torch.tensor([[140, 116, 127], [90, 100, 80]])  # A row's scales may be 2 ** 24 apart.
    blocks[0, 2, 0] = 0x80
    scales[0, 2, 0] = 200
    rig = Rig(tiny.target, backend)
    matrix = rig.kernels.pack(open_stack(tmp_path, blocks, scales).read_expert(NAME, 0, **SHAPE), int8=False)
    assert matrix[0].nbytes == blocks[0].nbytes
    x = 127 * torch.eye(96)  # The cpu back end rounds inputs to 8 bits, which these survive.
    program = rig.kernels.compile(lambda ops: ops.linear(ops.select_logit_rows(ops.embed(x)), matrix), rig.cache, 96)
    assert torch.equal(program(ForwardBatch.of([rig.line(list(range(96)))])), 127 * dequantised(blocks, scales)[0])


def test_only_the_expert_that_is_asked_for_is_read(tmp_path):
    blocks, scales = random_mxfp4(**SHAPE)
    scales[1, 5, 1] = 255  # E8M0's NaN
    weights = open_stack(tmp_path, blocks, scales)
    before = weights.fingerprint(None)
    weights.read_expert(NAME, 0, **SHAPE)
    assert weights.fingerprint(None) != before
    with pytest.raises(StartupError, match=r"gate_up_proj in .*model\.safetensors has values that are not finite"):
        weights.read_expert(NAME, 1, **SHAPE)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda blocks, scales: (blocks[:2], scales), r"is \[2, 64, 3, 16\], but config.json gives \[3, 64, 3, 16\]"),
        (lambda blocks, scales: (blocks, scales.float()), "MXFP4 is in bytes"),
        (lambda blocks, scales: (blocks, scales, None), "needs a quantization_config"),
        (lambda blocks, scales: (blocks, 0 * scales), "ends in zeros"),
    ],
)
def test_damage_is_named(tmp_path, damage, cause):
    with pytest.raises(StartupError, match=cause):
        open_stack(tmp_path, *damage(*random_mxfp4(**SHAPE))).read_expert(NAME, 0, **SHAPE)


def test_only_experts_are_sized_as_mxfp4(tmp_path):
    storage = find_format({"model_type": "gpt_oss", "quantization_config": MXFP4}, tmp_path / "config.json").storage
    assert storage(NAME).bytes_each == 0.5625
    assert not any(map(storage, ["model.layers.0.self_attn.q_proj", "model.layers.0.mlp.router", "lm_head"]))


def test_stacked_experts_in_another_format_are_left_to_vllm(tmp_path):
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "fp8"}}
    with pytest.raises(StartupError, match=r"plain or in mxfp4, not in fp8\. `runtime: vLLM` may serve it"):
        find_format(config, tmp_path / "config.json")

"""Each published layout is recognised, and what cannot work is refused by name."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from specfleet_api.settings import DraftChoice, EngineSettings, StartupError
from specfleet_engine.loader.rank import load_rank
from specfleet_engine.models.head_readers import read_head_config
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.server.draft_control import DraftControl
from specfleet_engine.speculation.remote.worker import DraftWorker
from tests.engine.speculation.heads.support import check_head, serve, unseen
from tests.support.engine import build
from tests.support.head_training import EAGLE_LAYER, HIDDEN, MASK_TOKEN, DFlash, Eagle, Medusa, save_head
from tests.support.kernels import full_only
from tests.support.tiny_models import VOCAB

pytestmark = pytest.mark.usefixtures("seeded")


def test_eagle_in_the_layout_of_speculators_with_its_own_embeddings_and_layers(trained, tmp_path):
    head = Eagle(torch.randn(VOCAB, HIDDEN), trained.known, taps=(0, 3, 7), normed_residual=True)
    tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in head.tensors().items()}
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": EAGLE_LAYER, "target_hidden_size": None}
    config |= {"draft_vocab_size": len(head.known), "eagle_aux_hidden_state_layer_ids": [0, 3, 7]}
    check_head(trained, head, save_head(tmp_path, config, tensors | {"embed_tokens.weight": head.table}))


def test_eagle_in_the_layout_of_specforge_with_the_whole_vocabulary(trained, tmp_path):
    head = Eagle(trained.teacher.table, torch.arange(VOCAB), taps=(1, 3, 6))
    config = EAGLE_LAYER | {"architectures": ["LlamaForCausalLMEagle3"]}
    config |= {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5], "use_aux_hidden_state": True}}
    check_head(trained, head, save_head(tmp_path, config, head.state_dict()))


@pytest.mark.parametrize("ranks", [1, full_only(2)])
def test_eagle_in_the_layout_of_nvidia_uses_the_targets_matrix_for_logits(trained, tmp_path, ranks):
    head = Eagle(trained.teacher.table, torch.arange(VOCAB))
    head.lm_head.weight = trained.teacher.model.lm_head.weight
    config = EAGLE_LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": None}
    tensors = {name: tensor for name, tensor in head.state_dict().items() if name != "lm_head.weight"}
    check_head(trained, head, save_head(tmp_path, config, tensors), tensor_parallel=ranks)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    "flags", [{"fc_norm": True, "norm_output": True}, {"norm_before_fc": True}, {"norm_output": True}], ids="+".join
)
def test_eagle_3_1(trained, tmp_path, flags, backend):
    head = Eagle(trained.teacher.table, trained.known, **flags)
    check_head(trained, head, head.save(tmp_path, **flags), backend=backend)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_eagle_with_several_qwen3_layers_biases_a_window_and_four_taps(trained, tmp_path, backend):
    taps = [1, 2, 4, 6]
    head = Eagle(
        trained.teacher.table, trained.known, taps, windows=[3, None], qk_norm=True, bias=True, normed_residual=True
    )
    layers = {"model_type": "qwen3", "head_dim": 16, "num_hidden_layers": 2}
    layers |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3, "attention_bias": True}
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": EAGLE_LAYER | layers}
    config |= {"draft_vocab_size": len(head.known), "eagle_aux_hidden_state_layer_ids": taps}
    tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in head.tensors().items()}
    check_head(trained, head, save_head(tmp_path, config, tensors), backend=backend)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_dflash_in_the_layout_of_z_lab_fills_in_a_block_of_sixteen(trained, tmp_path, backend):
    head = DFlash(trained.teacher, block_size=16, bias=True)
    seen = check_head(trained, head, head.save(tmp_path), k=16, requests=unseen(2, max_tokens=18), backend=backend)
    assert max(len(path) for _, path, _ in seen) == 14


def test_heads_of_their_own_size_need_not_divide_the_hidden_size(trained, tmp_path):
    config = Path(trained.heads["dflash"].save(tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_attention_heads": 6}))
    layer = read_head_config(tmp_path, "dflash", read_config(Path(trained.target))).layer
    assert (layer.hidden, layer.heads, layer.head_dim) == (HIDDEN, 6, 16)


def test_dflash_without_layer_ids_reads_evenly_spaced_layers(trained, tmp_path):
    head = DFlash(trained.teacher, taps=(2, 4, 6), windows=[None] * 3)
    check_head(trained, head, head.save(tmp_path, target_layer_ids=None))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({}, {"sliding_window_non_causal": False}),
        ({"windows": [6, 6], "causal": True}, {"sliding_window_non_causal": False}),
        ({"windows": [6, None]}, {"sliding_window_non_causal": True}),
        ({"from_anchor": True}, {"sample_from_anchor": True}),
    ],
    ids=["full", "causal window", "non-causal window", "from the anchor"],
)
def test_dflash_in_the_layout_of_speculators(trained, tmp_path, options, fields, backend):
    head = DFlash(trained.teacher, trained.known, taps=(0, 3, 7), **options)
    head.table = torch.randn(VOCAB, HIDDEN)
    config = {"speculators_model_type": "dflash", "transformer_layer_config": head.layer_config(), "block_size": 5}
    config |= {"aux_hidden_state_layer_ids": head.taps, "mask_token_id": MASK_TOKEN}
    config |= {"draft_vocab_size": len(head.known), "architectures": ["DFlashSpeculator"]}
    folder = save_head(tmp_path, config | fields, head.tensors() | {"embed_tokens.weight": head.table})
    check_head(trained, head, folder, backend=backend)


def test_dflash_in_the_layout_of_torchspec(trained, tmp_path):
    head = DFlash(trained.teacher, taps=(2, 6), block_size=16)
    config = EAGLE_LAYER | {"model_type": "dflash", "num_hidden_layers": 2, "num_target_layers": 2}
    config |= {"target_layer_ids": [1, 5], "mask_token_id": MASK_TOKEN}
    tensors = head.tensors()
    for name, stored in {"fc": "context_proj", "hidden_norm": "context_norm", "norm": "final_norm"}.items():
        tensors[f"{stored}.weight"] = tensors.pop(f"{name}.weight")
    check_head(trained, head, save_head(tmp_path, config, tensors))


@pytest.mark.parametrize("shared", [False, True])
def test_medusa_in_the_layout_of_vllm_with_a_token_map(trained, tmp_path, shared):
    head = Medusa(blocks=1)
    known = trained.known
    tensors = {"token_map": trained.known}
    for index, (block, output) in enumerate(head):
        block.linear.bias = None
        output.weight = head[0][1].weight if shared else output.weight
        output.register_forward_hook(lambda _, __, y: torch.full_like(y, -1e4).index_copy(2, known, y[..., known]))
        tensors[f"blocks.{index}.layers.0.weight"] = block.linear.weight.data
        tensors[f"lm_heads.{0 if shared else index}.weight"] = (
            output.weight.data if shared else output.weight.data[known]
        )
    config = {"model_type": "medusa", "hidden_size": HIDDEN, "vocab_size": VOCAB, "num_heads": 3}
    config |= {"num_hidden_layers": 1, "truncated_vocab_size": len(known), "original_lm_head": shared}
    check_head(trained, head, save_head(tmp_path, config, tensors))


def test_medusa_without_matrices_for_logits_uses_the_targets(trained, tmp_path):
    head = Medusa(blocks=1)
    for _, output in head:
        output.weight = trained.teacher.model.lm_head.weight
    tensors = {name: tensor for name, tensor in head.state_dict().items() if "linear" in name}
    check_head(trained, head, save_head(tmp_path, {"medusa_num_heads": 3}, tensors, "medusa_lm_head.safetensors"))


def test_a_pickled_head_is_refused_with_a_command_that_converts_it(trained, kind, tmp_path, monkeypatch):
    head = trained.heads[kind]
    (tmp_path / "config.json").write_text(Path(trained.folders[kind], "config.json").read_text())
    torch.save(head.state_dict() if kind == "medusa" else head.tensors(), tmp_path / "head.bin")
    with pytest.raises(StartupError, match="pickle, which is never loaded") as refusal:
        serve(trained, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["-c", "head.bin"])
    exec(shlex.split(re.search("python -c .*", str(refusal.value))[0])[2], {})
    check_head(trained, head, str(tmp_path))


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("eagle", {"target_hidden_size": 4096}, "hidden size 4096, and this one has 64"),
        ("eagle", {"vocab_size": 250}, f"vocabulary of 250, and the target has {VOCAB}"),
        ("eagle", {"rope_theta": float("nan")}, "rope_theta must be a positive number"),
        ("eagle", {"vocab_size": 1000}, "vocabulary of 1000"),
        ("eagle", {"eagle_aux_hidden_state_layer_ids": "2,4,5"}, "must be a list of whole numbers"),
        ("medusa", {"vocab_size": 1000}, "vocabulary of 1000"),
        ("medusa", {"hidden_size": 4096}, "hidden size 4096, and this one has 64"),
        ("medusa", {"medusa_num_layers": 1}, "more blocks than the 1"),
        ("eagle", {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, r"layers \[2, 16, 29\].* 0 to 7"),
        ("eagle", {"num_hidden_layers": 2}, "lack layers.1.input_layernorm.weight"),
        ("eagle", {"norm_before_fc": True}, "lack input_norm.weight"),
        ("eagle", {"fc_norm": "yes"}, "fc_norm must be true or false"),
        ("eagle", {"kv_lora_rank": 512}, "kv_lora_rank = 512, which is not supported. `runtime: vLLM` may"),
        ("eagle", {"architectures": ["PEagleDraftModel"]}, "P-EAGLE"),
        ("eagle", {"layer_types": ["sliding_attention"]}, "sliding_window must be a whole number"),
        ("eagle", {"layer_types": ["linear_attention"]}, "layer_types must list"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "'DFlash2DraftModel'.* `runtime: vLLM` may"),
        ("dflash", {"projector_type": "domino"}, "projector_type = 'domino'"),
        ("dflash", {"block_size": 64}, "block_size must be from 2 to 63"),
        ("dflash", {"hidden_size": 4096}, "hidden size 4096, and this one has 64"),
        ("dflash", {"dflash_config": {"target_layer_ids": [1, 3, 4]}}, "mask_token_id must be a token id"),
        ("dflash", {"dflash_config": {"target_layer_ids": [1, 3, 7], "mask_token_id": 1}}, r"layers \[2, 4, 8\]"),
        ("dflash", {"layer_types": ["sliding_attention"], "sliding_window": 3}, "shorter than its block of 4"),
        (
            "dflash",
            {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8},
            "layer_types mix .* `runtime: vLLM` may",
        ),
        ("eagle", {"draft_vocab_size": 100}, r"d2t .* is \[242\]"),
        ("eagle", {"speculators_model_type": "dspark"}, "only EAGLE-3, DFlash and Medusa"),
        ("medusa", {"medusa_num_heads": 4}, "lack 3.0.linear.weight"),
        ("medusa", {"medusa_num_heads": "three"}, "medusa_num_heads must be a whole number"),
        ("medusa", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
    ],
)
def test_a_head_that_does_not_suit_the_target_is_refused(trained, tmp_path, kind, changes, cause):
    config = Path(trained.heads[kind].save(tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(StartupError, match=cause):
        serve(trained, str(tmp_path))


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("eagle", {"eviction": "H2O", "kv_budget": 64}, "with eviction"),
        ("eagle", {"host_offload": "1Mi", "host_offload_dtype": "int8"}, "with a host tier's own dtype"),
        ("dflash", {"eviction": "H2O", "kv_budget": 64}, "DFlash draft cannot be combined with eviction"),
    ],
)
def test_settings_that_cannot_work_with_a_head_are_refused(trained, kind, settings, cause):
    with pytest.raises(StartupError, match=cause):
        load_rank(EngineSettings(trained.target, draft=trained.folders[kind], device="cpu", **settings))


def test_a_head_for_another_target_is_refused_before_the_targets_weights_are_needed(trained, kind, tmp_path):
    target = shutil.copytree(trained.target, tmp_path / "target", ignore=shutil.ignore_patterns("*.safetensors"))
    config = Path(trained.heads[kind].save(tmp_path / "head"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": 1000}))
    with pytest.raises(StartupError, match="vocabulary of 1000"):
        build(str(target), str(config.parent))


def test_a_head_is_refused_wherever_a_model_is_wanted(trained, kind):
    folder = trained.folders[kind]
    for attempt, cause in [
        (lambda: build(folder), "be a target"),
        (lambda: DraftWorker.load(EngineSettings(folder, device="cpu")), "draft pool"),
        (lambda: trained.plain.draft_loader.open(DraftChoice(folder)), "swapped in"),
    ]:
        with pytest.raises(StartupError, match=f"trained head.*{cause}"):
            attempt()


def test_an_engine_with_a_head_refuses_another_draft_and_a_pool(trained, kind):
    settings = EngineSettings(trained.target, draft=trained.folders[kind])
    drafts = DraftControl(settings, SimpleNamespace(engine=serve(trained, settings.draft)), "token")
    with pytest.raises(ValueError, match="with a trained head cannot change its draft"):
        drafts.swap(DraftChoice(trained.target))
    with pytest.raises(ValueError, match="cannot use a pool"):
        drafts.use_pool([])
    assert not list(drafts.collect())  # from which the operator learns to replace the pods


@pytest.mark.parametrize(
    ("kind", "name", "tensor", "cause"),
    [
        ("eagle", "fc.weight", None, "lack fc.weight"),
        ("eagle", "lm_head.weight", None, "lack lm_head.weight"),
        ("eagle", "d2t", None, "lack d2t"),
        ("eagle", "d2t", torch.full((242,), 100), "ids from 100 to 341"),
        ("eagle", "d2t", torch.zeros(242), "d2t is torch.float32"),
        ("eagle", "fc.bias", torch.zeros(HIDDEN), "fc.bias is not supported"),
        ("eagle", "norm.weight", torch.full((HIDDEN,), torch.nan), "norm.weight .* not finite"),
        ("dflash", "lm_head.weight", None, "lack lm_head.weight"),
        ("dflash", "hidden_norm.weight", None, "lack hidden_norm.weight"),
        ("medusa", "0.0.linear.weight", None, "neither 0.0.linear.weight"),
        ("medusa", "0.0.linear.weight", torch.zeros(32, 32), r"is \[32, 32\]"),
        ("medusa", "1.0.linear.bias", None, "lack 1.0.linear.bias"),
        ("medusa", "1.2.weight", None, "lack 1.2.weight"),
        ("medusa", "1.2.weight", torch.zeros(100, HIDDEN), r"is \[100, 64\]"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(trained, tmp_path, kind, name, tensor, cause):
    (path,) = Path(trained.heads[kind].save(tmp_path)).glob("*.safetensors")
    tensors = load_file(path) | {name: tensor}
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, path)
    with pytest.raises(StartupError, match=cause):
        serve(trained, str(tmp_path))

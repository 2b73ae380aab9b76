"""Each published layout is recognised, and what cannot work is refused by name."""

import json
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from specfleet_api.settings import DraftChoice, EngineSettings, StartupError
from specfleet_engine.loader.rank import load_rank
from specfleet_engine.server.draft_control import DraftControl
from specfleet_engine.speculation.remote.worker import DraftWorker
from tests.engine.speculation.heads.support import check_predictions, serve, unseen, watch_predictions
from tests.support.engine import build, fixed, run
from tests.support.head_training import EAGLE_LAYER, HIDDEN, Eagle, Medusa, save_head
from tests.support.tiny_models import VOCAB


def check(trained, head, folder):
    engine = serve(trained, folder)
    seen = watch_predictions(engine)
    run(engine, unseen(2, max_tokens=8), fixed(3))
    check_predictions(trained.teacher, head, seen)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def test_eagle_in_the_layout_of_speculators_with_its_own_embeddings_and_layers(trained, tmp_path):
    head = Eagle(torch.randn(VOCAB, HIDDEN), trained.known, taps=(0, 3, 7), normed_residual=True)
    tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in head.tensors().items()}
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": EAGLE_LAYER, "target_hidden_size": None}
    config |= {"draft_vocab_size": len(head.known), "eagle_aux_hidden_state_layer_ids": [0, 3, 7]}
    check(trained, head, save_head(tmp_path, config, tensors | {"embed_tokens.weight": head.table}))


def test_eagle_in_the_layout_of_specforge_with_the_whole_vocabulary(trained, tmp_path):
    head = Eagle(trained.teacher.table, torch.arange(VOCAB), taps=(1, 3, 6))
    config = EAGLE_LAYER | {"architectures": ["LlamaForCausalLMEagle3"]}
    config |= {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5], "use_aux_hidden_state": True}}
    check(trained, head, save_head(tmp_path, config, head.state_dict()))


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
    check(trained, head, save_head(tmp_path, config, tensors))


def test_medusa_without_matrices_for_logits_uses_the_targets(trained, tmp_path):
    head = Medusa(blocks=1)
    for _, output in head:
        output.weight = trained.teacher.model.lm_head.weight
    tensors = {name: tensor for name, tensor in head.state_dict().items() if "linear" in name}
    check(trained, head, save_head(tmp_path, {"medusa_num_heads": 3}, tensors, "medusa_lm_head.safetensors"))


def test_a_pickled_head_is_refused_with_a_command_that_converts_it(trained, kind, tmp_path, monkeypatch):
    head = trained.heads[kind]
    (tmp_path / "config.json").write_text(Path(trained.folders[kind], "config.json").read_text())
    torch.save(head.tensors() if kind == "eagle" else head.state_dict(), tmp_path / "head.bin")
    with pytest.raises(StartupError, match="pickle, which is never loaded") as refusal:
        serve(trained, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["-c", "head.bin"])
    exec(shlex.split(re.search("python -c .*", str(refusal.value))[0])[2], {})
    check(trained, head, str(tmp_path))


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
        ("eagle", {"num_hidden_layers": 2}, "num_hidden_layers = 2"),
        ("eagle", {"norm_before_fc": True}, "norm_before_fc = True"),
        ("eagle", {"draft_vocab_size": 100}, r"d2t .* is \[242\]"),
        ("eagle", {"speculators_model_type": "dflash"}, "only EAGLE-3 and Medusa"),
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
        ("eagle", {"tensor_parallel": 2}, "with tensor parallelism"),
        ("medusa", {"tensor_parallel": 2}, "with tensor parallelism"),
    ],
)
def test_settings_that_cannot_work_with_a_head_are_refused(trained, kind, settings, cause):
    with pytest.raises(StartupError, match=cause):
        load_rank(EngineSettings(trained.target, draft=trained.folders[kind], device="cpu", **settings))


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
        ("eagle", "d2t", None, "lack d2t"),
        ("eagle", "d2t", torch.full((242,), 100), "ids from 100 to 341"),
        ("eagle", "d2t", torch.zeros(242), "d2t is torch.float32"),
        ("eagle", "fc.bias", torch.zeros(HIDDEN), "fc.bias is not supported"),
        ("eagle", "norm.weight", torch.full((HIDDEN,), torch.nan), "norm.weight .* not finite"),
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

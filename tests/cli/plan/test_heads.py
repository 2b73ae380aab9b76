import json

import pytest
import torch

from specfleet_engine.loader.rank import load_rank
from tests.support.head_training import HIDDEN, LAYERS, Eagle, Medusa, save_head
from tests.support.plan import SHAPES, llama, settings_of
from tests.support.tiny_models import VOCAB, save_model

EAGLE = SHAPES["8b"] | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
DFLASH = SHAPES["8b"] | {"num_hidden_layers": 5, "block_size": 8, "architectures": ["DFlashDraftModel"]}
DFLASH |= {"dflash_config": {"mask_token_id": 0}}


@pytest.fixture(autouse=True)
def heads(tmp_path):
    for name, config in {"eagle": EAGLE, "dflash": DFLASH, "medusa": {"medusa_num_heads": 3}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("quantization", ["auto", "int4"])
@pytest.mark.parametrize("kind", ["eagle", "medusa"])
def test_a_heads_weights_and_pages_are_those_that_an_engine_loads(plan, tmp_path, kind, quantization):
    if kind == "eagle":
        head = Eagle(torch.zeros(VOCAB, HIDDEN), torch.arange(100))
        config = json.loads((tmp_path / head.save(tmp_path / kind) / "config.json").read_text())
        save_head(tmp_path / kind, config, head.tensors() | {"embed_tokens.weight": head.table})
    else:
        Medusa().save(tmp_path / kind)
    spec = {"device": "cpu", "target": {"model": save_model(tmp_path / "target", num_hidden_layers=LAYERS)}}
    spec |= {"draft": {"model": kind, "quantization": quantization}, "kvCache": {"size": "8Mi"}}
    memory = plan(spec)["engine"]["memory"]
    loaded = load_rank(settings_of(spec))
    assert memory["weight_bytes"] + memory["draft_bytes"] == loaded.weight_bytes
    assert memory["budget"] == vars(loaded.pool_size)


def test_medusa_takes_no_pages_and_drafts_a_level_for_each_head(plan):
    eagle, medusa = (plan(llama(draft=kind), "--gpu=H100") for kind in ("eagle", "medusa"))
    assert [len(each["loads"][0]["depths"]) for each in (eagle, medusa)] == [16, 3]
    assert [each["sequences"][-1]["speculating"] < each["sequences"][-1]["plain"] for each in (eagle, medusa)] == [1, 0]
    assert "may take less" in eagle["warnings"][0]


def test_dflash_pays_for_one_block_at_any_depth(plan):
    depths = plan(llama(draft="dflash"), "--gpu=H100")["loads"][0]["depths"]
    speedups = [depth["speedup"] for depth in depths]
    assert len(depths) == 7 and speedups == sorted(speedups)


def test_the_first_rank_holds_the_whole_head(plan):
    whole, split = (plan(llama(draft="dflash", ranks=ranks), "--gpu=H100")["engine"]["memory"] for ranks in (1, 2))
    assert split["draft_bytes"] == whole["draft_bytes"] and split["weight_bytes"] < whole["weight_bytes"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pool": {"replicas": 1}}, "run in a draft pool"),
        ({"target": "1b"}, "hidden size 4096"),
        ({"kvCache": {"eviction": {"policy": "H2O", "budget": 256}}}, "eviction"),
    ],
)
def test_a_plan_refuses_what_an_engine_with_a_head_would(run, changes, cause):
    result = run(llama(draft="eagle", **changes), "--gpu=H100")
    assert result.exit_code and cause in " ".join(result.output.split())

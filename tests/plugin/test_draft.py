"""The choice of a draft's method, and of the largest K that it allows."""

import json
from argparse import Namespace

import pytest

from specfleet_vllm.checkpoints import Checkpoint
from specfleet_vllm.draft import K_KEY, Detected, complete, draft_checkpoint, fit_target, speculative_config
from specfleet_vllm.failures import StartupError

TARGET = Checkpoint("org/target", "v2")


def never_asked(config):
    raise AssertionError(f"vLLM was asked about {config}")


def completed(folder, layout, detect=never_asked, **given):
    (folder / "config.json").write_text(json.dumps(layout))
    config = complete({"model": str(folder), K_KEY: 8, **given}, TARGET, Checkpoint(str(folder)), detect)
    assert config.pop("model") == str(folder)
    return config


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ({"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 32000}, {"method": "eagle3"}),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, {"method": "eagle3"}),
        ({"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}, {"method": "eagle3"}),
        ({"speculators_model_type": "peagle"}, {"method": "eagle3", "parallel_drafting": True}),
        ({"architectures": ["DFlashDraftModel"], "block_size": 16}, {"method": "dflash"}),
        ({"architectures": ["DFlashDraftModel"], "dflash_config": {"block_size": 4}}, {"method": "dflash", K_KEY: 3}),
        ({"speculators_model_type": "dflash", "block_size": 8}, {"method": "dflash", K_KEY: 7}),
    ],
)
def test_the_method_and_the_limit_come_from_the_config_whatever_the_name(tmp_path, layout, expected):
    assert completed(tmp_path, layout) == {K_KEY: 8} | expected


@pytest.mark.parametrize("block_size", ["16", 16.0, 1])
def test_a_malformed_block_size_is_named(tmp_path, block_size):
    with pytest.raises(StartupError, match="block_size in the draft's"):
        completed(tmp_path, {"architectures": ["DFlashDraftModel"], "block_size": block_size})


def test_vllm_decides_about_any_other_layout(tmp_path):
    config = completed(tmp_path, {"architectures": ["LlamaForCausalLM"]}, detect=lambda _: Detected("draft_model"))
    assert config == {"method": "draft_model", K_KEY: 8}


def test_a_given_method_is_kept(tmp_path):
    assert completed(tmp_path, {"architectures": ["LlamaForCausalLMEagle3"]}, method="eagle")["method"] == "eagle"


@pytest.mark.parametrize(("layers", "k"), [(1, 8), (3, 6), (10, 8)])
def test_the_targets_own_layers_draft_a_whole_number_of_rounds(tmp_path, layers, k):
    target = Checkpoint(str(tmp_path), "v2")
    config = complete({"model": target.name, K_KEY: 8}, target, target, lambda _: Detected("mtp", layers))
    assert config == {"method": "mtp", "revision": "v2", K_KEY: k}


@pytest.mark.parametrize(("asked", "recurrent", "k"), [(16, True, 3), (2, True, 2), (16, False, 16)])
def test_a_target_with_a_recurrent_state_gets_short_drafts(asked, recurrent, k):
    assert fit_target({"method": "ngram", K_KEY: asked}, lambda: recurrent) == {"method": "ngram", K_KEY: k}


def test_a_folder_with_a_dotted_name_is_not_taken_for_a_class(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "draft.v2").mkdir()
    assert complete({"model": "draft.v2"}, TARGET, Checkpoint("draft.v2"), never_asked)["method"] == "draft_model"


@pytest.mark.parametrize("config", [{"method": "ngram"}, {"model": "ngram"}, {"model": "[ngram]", "method": "ngram"}])
def test_ngrams_have_no_checkpoint(config):
    assert draft_checkpoint(config, Namespace()) is None
    assert complete(config, TARGET, None, never_asked)["method"] == "ngram"


def test_the_short_flags_move_into_the_config():
    args = Namespace(speculative_config={"num-speculative-tokens": 3}, spec_model="org/draft", spec_tokens=None)
    assert speculative_config(args) == {"model": "org/draft", K_KEY: 3}
    assert args.spec_model is None
    args.spec_tokens = 2
    with pytest.raises(StartupError, match="--spec-tokens, not both"):
        speculative_config(args)


@pytest.mark.parametrize("config", [{K_KEY: "4"}, {K_KEY: 0}, {"model": 7}, ["ngram"]])
def test_a_malformed_config_is_refused(config):
    with pytest.raises(StartupError, match="--speculative-config must be"):
        speculative_config(Namespace(speculative_config=config))

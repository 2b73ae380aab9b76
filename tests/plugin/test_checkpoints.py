"""The look at a checkpoint's files: no pickles, and a hub that is down is no lasting error."""

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from specfleet_vllm.checkpoints import Checkpoint, safe_load_format
from specfleet_vllm.failures import EXIT_TRY_AGAIN, StartupError, explain
from tests.support.hub import MODEL, Hub


def folder_with(folder, *files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    return Checkpoint(str(folder))


@pytest.mark.parametrize(
    ("asked", "files", "expected"),
    [
        ("auto", ["model.safetensors", "pytorch_model.bin"], "safetensors"),
        ("HF", ["pytorch_model.bin", "old/consolidated.safetensors"], "safetensors"),
        ("auto", ["consolidated.safetensors"], "auto"),
        ("auto", ["model.safetensors", "2_Dense/model.safetensors", "2_Dense/pytorch_model.bin"], "safetensors"),
        ("fastsafetensors", ["model.safetensors"], "fastsafetensors"),
    ],
)
def test_the_load_format_cannot_fall_back_to_a_pickle(tmp_path, asked, files, expected):
    assert safe_load_format(asked, [folder_with(tmp_path, *files)]) == expected


def test_a_draft_cannot_fall_back_to_a_pickle_beside_a_target_in_mistrals_format(tmp_path):
    target = folder_with(tmp_path / "target", "consolidated.safetensors")
    draft = folder_with(tmp_path / "draft", "pytorch_model.bin", "old/model.safetensors")
    assert safe_load_format("auto", [target, draft]) == "safetensors"


@pytest.mark.parametrize(
    ("asked", "files"),
    [
        ("auto", ["pytorch_model.bin"]),
        ("pt", ["model.safetensors"]),
        ("safetensors", ["model.safetensors", "mask_embedding.pt"]),
        ("auto", ["model.safetensors", "2_Dense/pytorch_model.bin"]),
    ],
)
def test_a_model_that_needs_a_pickle_is_refused(tmp_path, asked, files):
    with pytest.raises(StartupError, match=r"(?i)pickle"):
        safe_load_format(asked, [folder_with(tmp_path, *files)])


def test_a_bucket_keeps_vllms_choice_of_loader():
    assert safe_load_format("auto", [Checkpoint("s3://models/chat")]) == "auto"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder_with(tmp_path / "model", "config.json", "model.safetensors")
    with Hub(tmp_path / "model") as hub:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(hub.url).model_info)
        yield hub


def cached(cache, *files):
    repository = cache / "models--org--tiny"
    folder_with(repository / "snapshots" / ("c" * 40), *files)
    folder_with(repository, "refs/main")
    (repository / "refs/main").write_text("c" * 40)
    return Checkpoint(MODEL, token=False, weights_cache=str(cache))


def test_the_hub_lists_a_model_and_an_unknown_one_is_explained(hub):
    assert sorted(Checkpoint(MODEL, token=False).files()) == ["config.json", "model.safetensors"]
    with pytest.raises(StartupError, match="'org/other' is neither a folder nor on the hub"):
        Checkpoint("org/other", token=False).files()


@pytest.mark.parametrize("files", [["config.json"], ["config.json", "model-00001-of-00002.safetensors"]])
def test_an_outage_is_a_passing_error_while_weights_are_missing(hub, tmp_path, files):
    hub.outages = [503]
    with pytest.raises(errors.HfHubHTTPError) as raised:
        cached(tmp_path / "cache", *files).files()
    assert explain(raised.value).exit_status == EXIT_TRY_AGAIN


def test_an_outage_does_not_stop_a_model_that_is_in_the_cache(hub, tmp_path):
    hub.outages = [503]
    assert cached(tmp_path / "cache", "model.safetensors").files() == ["model.safetensors"]

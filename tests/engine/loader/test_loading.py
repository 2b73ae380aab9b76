"""What loading accepts and refuses, and which back end it picks."""

import codecs
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from specfleet_api.generation import Chat, Message
from specfleet_api.settings import StartupError
from specfleet_engine.llm import LLM
from tests.support.engine import ask, build, oracle, oracle_greedy, solo
from tests.support.tiny_models import save_model, save_tokenizer


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny.target, tmp_path / "a model"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def index_only(folder, text):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(text)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: shutil.rmtree(f), "not a folder"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "cannot read .*config.json"),
        (lambda f: edit_config(f, model_type="gpt2"), "model_type = 'gpt2'"),
        (lambda f: edit_config(f, mlp_bias=True), "mlp_bias"),
        (lambda f: edit_config(f, num_hidden_layers=3), "lack model.layers.2"),
        (lambda f: edit_config(f, num_hidden_layers=0), "layers must be"),
        (lambda f: edit_config(f, intermediate_size=256), r"\[128, 64\], but config.json gives \[256, 64\]"),
        (lambda f: edit_config(f, hidden_size="wide"), "hidden_size"),
        (lambda f: edit_config(f, rms_norm_eps=float("nan")), "rms_norm_eps"),
        (lambda f: edit_config(f, rope_parameters={"rope_theta": 1e-300}), "frequencies are not finite"),
        (lambda f: edit_config(f, rope_parameters={"rope_theta": 0.0}), "rope_theta must be a positive number"),
        (lambda f: edit_config(f, rope_parameters={"rope_theta": "n/a"}), "rope_theta must be a positive number"),
        (lambda f: edit_config(f, vocab_size=100), "258 tokens but only 100 embeddings"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "only safetensors"),
        (lambda f: os.truncate(f / "model.safetensors", 5000), "cannot read .*model.safetensors"),
        (lambda f: index_only(f, '{"weight_map": null}'), "weight_map"),
        (lambda f: index_only(f, '{"weight_map": {"a": "../b"}}'), "weight_map"),
        (lambda f: (f / "generation_config.json").write_text('{"eos_token_id": "end"}'), "in .*generation_config"),
        (lambda f: (f / "chat_template.jinja").write_text("{% for"), "chat template .* is broken"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer"),
    ],
)
def test_a_damaged_model_is_refused_with_the_cause(folder, damage, message):
    damage(folder)
    with pytest.raises(StartupError, match=message):
        build(str(folder))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_size": "512Ki"}, "512Ki cannot hold one request of 2048 tokens, which takes 1Mi"),
        ({"kv_size": "100Ti"}, "too little memory"),
        ({"max_model_len": 4096}, "4096, but the model has 2048"),
        ({"draft": "~nobody-by-this-name/x"}, "cannot be a folder"),
        ({"draft": "x" * 300}, "cannot be a folder"),
        ({"revision": "v2"}, "is a folder"),
        ({"draft_revision": "v2"}, "--draft-revision needs --draft"),
        ({"draft": "not a model!"}, "neither a folder nor on the hub"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_cause(tiny, settings, message):
    with pytest.raises(StartupError, match=message):
        build(tiny.target, **settings)


def test_a_draft_with_another_tokenizer_is_refused_naming_the_first_difference(tiny, folder):
    save_tokenizer(folder, specials=["<|end|>", "<|begin|>"])
    with pytest.raises(StartupError, match=r"token 1 is '<\|start\|>' in the target and '<\|begin\|>' in the draft"):
        build(tiny.target, str(folder))


def test_the_python_class_takes_numbers_for_sizes_and_paths_for_models(tiny):
    llm = LLM(Path(tiny.target), draft=Path(tiny.draft), device="CPU", threads=1, kv_size=4 << 20, host_offload=2e6)
    assert llm.engine.stats.kv_pages == build(tiny.target, tiny.draft, kv_size="4Mi").stats.kv_pages
    (reply,) = llm.generate([[5, 6]], temperature=0, max_tokens=5, ignore_eos=True)
    assert reply.token_ids == oracle_greedy(tiny.target, [5, 6], 5)


def test_no_code_from_the_model_runs(folder, tmp_path):
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "custom.Config", "AutoTokenizer": ["custom.T", "custom.T"]})
    build(str(folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (b"", "utf-16"), (b"", "utf-8")])
def test_files_saved_on_windows_read_like_clean_ones(folder, engine, mark, encoding):
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(mark + path.read_text().replace("\n", "\r\n").encode(encoding))
    requests = [ask(Chat((Message("user", "Grüße"),)))]
    assert solo(build(str(folder)), requests) == solo(engine, requests)


def test_the_fingerprint_follows_the_target_and_not_its_files_or_draft(tiny, engine, tmp_path):
    oracle(tiny.target).save_pretrained(tmp_path, max_shard_size="100KB")
    save_tokenizer(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert build(str(tmp_path)).info.fingerprint == engine.info.fingerprint
    assert build(tiny.draft).info.fingerprint != engine.info.fingerprint
    assert build(tiny.target, dtype="bfloat16").info.fingerprint != engine.info.fingerprint


def test_other_end_tokens_change_the_fingerprint_but_not_that_of_the_logits(tiny, folder, engine):
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 1]}')
    info = build(str(folder)).info
    assert info.fingerprint != engine.info.fingerprint
    assert info.logits_fingerprint == engine.info.logits_fingerprint != build(tiny.draft).info.logits_fingerprint


def test_a_shape_that_the_c_kernels_lack_runs_on_the_reference_with_a_warning(tmp_path, caplog):
    model = save_model(tmp_path, hidden_size=40)
    assert solo(build(model, threads=1), [ask((5, 6))])[0].tokens == oracle_greedy(model, [5, 6], 40)
    assert "reference back end" in caplog.text
    with pytest.raises(StartupError, match="multiples of 32"):
        build(model, backend="cpu")


def test_the_tuned_path_is_the_default_on_a_cpu(tiny, caplog):
    caplog.set_level("INFO")
    build(tiny.target, tiny.draft)
    assert "on the cpu (" in caplog.text


def test_a_function_is_first_called_on_one_value_and_so_on_one_thread(tiny):
    sizes = {}

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("cos", "sin", "exp", "log"):
                sizes.setdefault(function.__name__, []).append(args[0].numel())
            return function(*args, **kwargs or {})

    with Watch():
        solo(build(tiny.target, backend="reference", threads=2), [ask("a", temperature=1, max_tokens=2)])
    torch.set_num_threads(1)
    assert {calls[0] for calls in sizes.values()} == {1} and max(sizes["cos"]) > 2048

import codecs
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from specfleet_api.generation import Chat, Message
from specfleet_api.settings import StartupError
from specfleet_engine.util import host
from tests.support.engine import ask, build, oracle, oracle_greedy, solo
from tests.support.hub import MODEL, TOKEN, Hub
from tests.support.server import ENV
from tests.support.tiny_models import save_model, save_tokenizer


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny.target, tmp_path / "a model"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: shutil.rmtree(f), "not a folder"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "cannot read .*config.json"),
        (lambda f: edit_config(f, model_type="gpt2"), "model_type = 'gpt2'"),
        (lambda f: edit_config(f, attention_bias=True), "attention_bias"),
        (lambda f: edit_config(f, num_hidden_layers=3), "lack model.layers.2"),
        (lambda f: edit_config(f, num_hidden_layers=0), "layers must be"),
        (lambda f: edit_config(f, intermediate_size=256), r"\[128, 64\], but config.json gives \[256, 64\]"),
        (lambda f: edit_config(f, hidden_size="wide"), "hidden_size"),
        (lambda f: edit_config(f, vocab_size=100), "258 tokens but only 100 embeddings"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "only safetensors"),
        (lambda f: os.truncate(f / "model.safetensors", 5000), "cannot read .*model.safetensors"),
        (lambda f: (f / "model.safetensors.index.json").write_text('{"weight_map": null}'), "weight_map"),
        (lambda f: (f / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}'), "weight_map"),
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


def test_cuda_without_a_gpu_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StartupError, match="finds no GPU"):
        build(tiny.target, device="cuda")


def test_a_draft_with_another_tokenizer_is_refused_naming_the_first_difference(tiny, folder):
    save_tokenizer(folder, specials=["<|end|>", "<|begin|>"])
    with pytest.raises(StartupError, match=r"token 1 is '<\|start\|>' in the target and '<\|begin\|>' in the draft"):
        build(tiny.target, str(folder))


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


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({"cpu.max": "max 100000\n", "memory.max": "max\n"}, 8, None),
        ({"cpu.max": "250000 100000\n", "memory.max": "1048576\n"}, 2, 1 << 20),
        ({"cpu.max": "50000 100000\n"}, 1, None),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8, None),
        ({"cpu/cpu.cfs_quota_us": "3000", "cpu/cpu.cfs_period_us": "1000", "memory/memory.limit_in_bytes": "9"}, 3, 9),
    ],
)
def test_a_containers_limits_bound_threads_and_memory(tmp_path, monkeypatch, files, cores, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    unlimited = host.memory_bytes(tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (host.cores(tmp_path), host.memory_bytes(tmp_path)) == (cores, memory or unlimited)


def fetch_from(hub, tmp_path, offline="0"):
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": offline, "HF_TOKEN": TOKEN, "HF_HUB_CACHE": str(tmp_path / "hub")}
    script = f"from specfleet_engine.models.files import fetch; print(fetch({MODEL!r}))"
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=ENV | env, text=True, stderr=subprocess.PIPE).strip()


@pytest.mark.parametrize("indexed", [False, True])
def test_weights_under_another_name_are_fetched_and_read(folder, engine, tmp_path, indexed):
    name = "weights-1.safetensors" if indexed else "gptq_model-4bit-128g.safetensors"
    (folder / "model.safetensors").rename(folder / name)
    if indexed:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with Hub(folder) as hub:
        assert build(fetch_from(hub, tmp_path)).info.fingerprint == engine.info.fingerprint


def test_a_mirror_that_announces_a_commit_which_it_lacks_gives_the_model_and_so_does_the_cache(folder, tmp_path):
    with Hub(folder) as hub:
        hub.announced = "a" * 40
        hub.flowing.set()
        fetched = fetch_from(hub, tmp_path)
    hub.assert_each_file_was_sent_once()
    assert {path.name: path.read_bytes() for path in Path(fetched).iterdir()} == hub.files
    assert fetch_from(hub, tmp_path, offline="1") == fetched


@pytest.mark.parametrize("cached", ["config.json", "config.json model.safetensors", "config.json tokenizer.json"])
def test_a_part_of_the_announced_commit_in_the_cache_does_not_pass_for_the_model(folder, tmp_path, cached):
    (part := tmp_path / "hub/models--org--tiny/snapshots" / ("a" * 40)).mkdir(parents=True)
    for name in cached.split():
        (part / name).write_bytes((folder / name).read_bytes())
    with Hub(folder) as hub:
        hub.announced = part.name
        hub.flowing.set()
        assert {path.name: path.read_bytes() for path in Path(fetch_from(hub, tmp_path)).iterdir()} == hub.files


def test_a_failed_listing_is_a_failed_download_and_leaves_no_part_of_a_model(folder, tmp_path):
    with Hub(folder) as hub, pytest.raises(subprocess.CalledProcessError) as failure:
        hub.lists = False
        fetch_from(hub, tmp_path)
    assert "cannot download model" in failure.value.stderr
    assert not list((tmp_path / "hub").rglob("config.json"))


def test_a_repository_without_a_config_is_refused_for_that(folder, tmp_path):
    (folder / "config.json").unlink()
    with Hub(folder) as hub:
        hub.flowing.set()
        with pytest.raises(StartupError, match=r"has no config\.json"):
            build(fetch_from(hub, tmp_path))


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

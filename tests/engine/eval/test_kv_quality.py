"""`specfleet bench quality`, full-precision layers, and the check at start."""

import json
import logging
import math
import xml.dom.minidom

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from specfleet_api.settings import StartupError
from specfleet_cli.main import app
from specfleet_engine.eval import kv_quality
from tests.support.engine import ask, build, oracle_logits, solo
from tests.support.tiny_models import QWEN2, save_model

TEXT = "".join(f"{number}\n" for number in range(200))
SMALL = ["--windows=2", "--context=120", "--scored=40", "--needles=2", "--device=cpu"]


def study(model, *flags):
    return CliRunner().invoke(app, ["bench", "quality", model, *SMALL, *flags], catch_exceptions=False)


def test_every_setting_is_reported_and_full_precision_is_what_transformers_gives(tiny, tmp_path):
    (text := tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    files = [f"--text={text}", f"--json={tmp_path / 'out.json'}", f"--plot={tmp_path / 'out.svg'}"]
    result = study(tiny.target, f"--draft={tiny.draft}", "--kv-ratio=0.5", *files)
    assert result.exit_code == 0, result.output
    rows = {row["setting"]: row for row in json.loads((tmp_path / "out.json").read_text())["settings"]}
    evictions = [f"{name} 0.5" for name in ("SlidingWindow", "H2O", "SnapKV", "Sketch", "Random")]
    assert list(rows) == ["full precision", *evictions, "fp8", "int8", "fp4"]
    tokens = build(tiny.target).tokenizer.encode(TEXT)
    losses = []
    for window in (tokens[:160], tokens[160:320]):
        losses += (-oracle_logits(tiny.target, window).log_softmax(1)[range(119, 159), window[120:]]).tolist()
    assert rows["full precision"]["perplexity"] == pytest.approx(math.exp(sum(losses) / 80), rel=1e-4)
    assert 1 == rows["full precision"]["agreement"] >= rows["int8"]["agreement"] > rows["fp4"]["agreement"]
    assert all(rows[name]["agreement"] < 0.9 for name in evictions)
    assert rows["full precision"]["acceptance"] > 0.5
    assert (rows["int8"]["capacity"], rows["full precision"]["needles"]) == (64 / 20, 0)
    assert f"{rows['fp4']['perplexity']:.2f}" in result.stdout
    assert "SnapKV 0.5" in xml.dom.minidom.parse(str(tmp_path / "out.svg")).toxml()


@pytest.mark.full
@pytest.mark.slow
def test_a_real_model_finds_needles_until_a_window_has_passed_them(tmp_path):
    flags = ["--kv-dtype=none", "--eviction=slidingwindow", "--kv-ratio=0.5", "--windows=1", "--context=200"]
    assert study("HuggingFaceTB/SmolLM2-360M-Instruct", *flags, f"--json={tmp_path / 'out.json'}").exit_code == 0
    assert [row["needles"] for row in json.loads((tmp_path / "out.json").read_text())["settings"]] == [1, 0.5]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--kv-dtype=fp3"], 2, "fp8,int8,fp4"),
        (["--kv-ratio=1"], 2, "0.01 to 0.99"),
        (["--plot=out.png"], 2, ".svg"),
        (["--text=absent.txt"], 1, "cannot read absent.txt"),
        (["--text=short.txt"], 1, "the text has 5 tokens"),
        (["--text=short.txt", "--json=short.txt"], 1, "named twice"),
        (["--context=5000"], 1, "the model has 2048"),
        (["--full-precision-layers=first"], 1, "not a layer's number"),
    ],
)
def test_bad_input_is_named(tiny, tmp_path, monkeypatch, flags, status, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("short")
    result = study(tiny.target, *flags)
    assert (result.exit_code, message in result.output) == (status, True), result.output


def test_layers_in_full_precision_cost_memory_and_lose_nothing(tiny):
    windows = [list(range(2, 130))]
    engines = [build(tiny.target, kv_dtype="fp4", full_precision_layers=layers) for layers in (None, "-1", "0, 1")]
    exact = build(tiny.target)
    wanted = torch.tensor(kv_quality.measure(exact, windows, 64, 0).losses)
    errors = [(torch.tensor(kv_quality.measure(e, windows, 64, 0).losses) - wanted).abs().mean() for e in engines]
    assert errors[0] > errors[1] > errors[2] == 0
    assert [engine.runner.token_bytes for engine in engines] == [8 * 9, 4 * 9 + 4 * 64, 8 * 64]
    assert solo(engines[2], [ask("Once")]) == solo(exact, [ask("Once")])
    with pytest.raises(StartupError, match="layer 2 cannot stay in full precision: the target's are 0 to 1"):
        build(tiny.target, kv_dtype="fp8", full_precision_layers="2")


def test_keys_with_outlier_channels_draw_a_warning_at_start(tmp_path, caplog):
    """The queries shrink as the keys grow, so the model itself is unchanged."""
    healthy = save_model(tmp_path / "healthy")
    skewed = save_model(tmp_path / "skewed")
    weights = load_file(path := tmp_path / "skewed/model.safetensors")
    for name, weight in weights.items():
        if "k_proj" in name or "q_proj" in name:
            weight[7::8] *= 256 if "k_proj" in name else 1 / 256
    save_file(weights, path, {"format": "pt"})

    def warned(model, **settings):
        caplog.clear()
        build(model, **settings)
        return any(record.levelno == logging.WARNING and "harms" in record.getMessage() for record in caplog.records)

    assert warned(skewed, kv_dtype="int8")
    assert warned(skewed, host_offload="1Mi", host_offload_dtype="int8")
    careful = {"kv_dtype": "int8", "full_precision_layers": "0,1"}
    assert not warned(skewed, **careful)
    assert warned(skewed, **careful, host_offload="1Mi", host_offload_dtype="int8")
    assert not warned(healthy, kv_dtype="int8")


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_qwen2s_biased_keys_draw_a_warning_that_names_the_layer_to_keep(tmp_path, caplog, kind):
    """The biases are on the channels that RoPE turns slowest, where they hardly change the model itself."""
    model = save_model(tmp_path, **QWEN2, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    weights = load_file(path := tmp_path / "model.safetensors")
    weights["model.layers.0.self_attn.k_proj.bias"][7::8] = -400
    save_file(weights, path, {"format": "pt"})
    text = list(range(2, 130))
    exact = -oracle_logits(model, text).log_softmax(1)[range(63, 127), text[64:]]

    def loss_error(**settings):
        caplog.clear()
        engine = build(model, kv_dtype=kind, kv_size="1Mi", max_tokens=128, **settings)
        return (torch.tensor(kv_quality.measure(engine, [text], 64, 0).losses) - exact).abs().mean()

    assert loss_error() > 0.3
    assert "harms this model" in caplog.text and "biases on keys are 400 in layer 0," in caplog.text
    assert loss_error(full_precision_layers="0") < 0.1
    assert "harms" not in caplog.text

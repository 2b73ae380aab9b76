import signal
import sys

import pytest
from typer.testing import CliRunner

from specfleet_api.policy import POLICY_ENV, Mode, Policy
from specfleet_api.settings import (
    API_KEY_ENV,
    EXIT_CANNOT_START,
    HOST_ENV,
    Backend,
    CaptureSettings,
    Device,
    DraftQuantization,
    Dtype,
    EngineSettings,
    Eviction,
    KvDtype,
    Quantization,
    StartupError,
)
from specfleet_cli.main import app
from specfleet_engine.server import main


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.delenv(POLICY_ENV, raising=False)
    monkeypatch.delenv(HOST_ENV, raising=False)
    monkeypatch.delenv(API_KEY_ENV, raising=False)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def parse(monkeypatch):
    """What the command would serve: settings, policy and options."""

    def run(*args):
        calls = []
        monkeypatch.setattr(main, "serve", lambda *given: calls.append(given) or 0)
        result = CliRunner().invoke(app, ["serve", *args])
        assert result.exit_code == 0, result.output
        return calls[0]

    return run


def test_the_defaults_are_the_declared_ones_on_loopback(parse):
    assert parse("m") == (EngineSettings("m"), Policy(k=16), main.ServerOptions("127.0.0.1", 8000, 9000, None, ()))


def test_a_pods_arguments_give_back_its_settings(parse):
    settings = EngineSettings(
        model="--odd name",
        revision="-r",
        dtype=Dtype.FLOAT16,
        max_model_len=99,
        draft="a=b",
        quantization=Quantization.INT4,
        draft_quantization=DraftQuantization.NONE,
        device=Device.CPU,
        backend=Backend.REFERENCE,
        mode=Mode.FIXED,
        k=0,
        max_k=2,
        lookup=False,
        kv_size="1Gi",
        memory_fraction=0.5,
        max_queue=0,
        kv_dtype=KvDtype.FP8,
        full_precision_layers="-1,0",
        prefix_caching=False,
        host_offload="2Gi",
        host_offload_dtype=KvDtype.FP4,
        eviction=Eviction.SNAP_KV,
        kv_ratio=0.25,
    )
    parsed, _, options = parse("--control-port=9001", "--alias=a", "--alias=b", *settings.to_args())
    assert parsed == settings
    assert (options.control_port, options.aliases) == (9001, ("a", "b"))


def test_choices_take_any_letter_case(parse):
    settings, _, _ = parse("m", "--mode", "Disabled", "--device", "CPU", "--eviction=snapkv", "--kv-budget=64")
    assert settings.eviction is Eviction.SNAP_KV
    assert settings.mode is Mode.DISABLED
    assert settings.device is Device.CPU


@pytest.mark.parametrize(("mode", "max_k", "k"), [("adaptive", 20, 20), ("fixed", 20, 4), ("fixed", 2, 2)])
def test_the_default_k(parse, mode, max_k, k):
    assert parse("m", f"--mode={mode}", f"--max-k={max_k}")[1].k == k


def test_the_policy_variable_overrides_the_flags_within_max_k(parse, monkeypatch):
    monkeypatch.setenv(POLICY_ENV, Policy(Mode.FIXED, 12, lookup=False).to_json())
    settings, policy, _ = parse("m", "--mode=disabled", "--k=1", "--max-k=8")
    assert policy == settings.policy == Policy(Mode.FIXED, 8, lookup=False)


def test_the_objective_comes_from_its_flag_unless_there_is_a_policy_variable(parse, monkeypatch):
    assert parse("m", "--time-per-output-token=20ms")[1] == Policy(k=16, time_per_output_token_s=0.02)
    for given in (Policy(), Policy(time_per_output_token_s=1.5)):
        monkeypatch.setenv(POLICY_ENV, given.to_json())
        assert parse("m", "--time-per-output-token=20ms")[1] == given


@pytest.mark.parametrize("given", ["20", "-1ms", "nans", "", 0.02])
def test_an_objective_that_is_no_time_is_refused_by_name(given):
    with pytest.raises(StartupError, match="--time-per-output-token"):
        EngineSettings("m", time_per_output_token=given)


def test_the_api_key_flag_wins_over_the_variable(parse, monkeypatch):
    monkeypatch.setenv(API_KEY_ENV, "variable")
    assert parse("m")[2].api_key.admits("Bearer variable")
    key = parse("m", "--api-key=flag")[2].api_key
    assert key.admits("Bearer flag")
    assert not key.admits("Bearer variable")


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (["--api-key="], {}, "empty"),
        ([], {API_KEY_ENV: ""}, "empty"),
        ([], {API_KEY_ENV: "\n"}, "empty"),
        ([], {API_KEY_ENV: "cl\u00e9"}, "ASCII"),
        (["--require-api-key"], {}, "needs a key"),
    ],
)
def test_an_unusable_api_key_never_leaves_the_server_open(flags, env, cause):
    result = CliRunner().invoke(app, ["serve", "m", *flags], env=env)
    assert result.exit_code == EXIT_CANNOT_START
    assert cause in result.output


def test_the_capture_flags_become_its_settings(parse):
    flags = ["--capture=s3://b/p", "--capture-ratio=0.5", "--capture-retention=2h", "--capture-max-size=5Mi"]
    assert parse("m", *flags)[2].capture == CaptureSettings("s3://b/p", 0.5, "2h", "5Mi")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--capture-ratio=0.5"], "--capture-ratio needs"),
        (["--capture=gs://bucket"], "--capture takes"),
        (["--capture=s3://"], "--capture takes"),
        (["--capture=d", "--capture-ratio=2"], "--capture-ratio"),
        (["--capture=d", "--capture-retention=soon"], "--capture-retention"),
        (["--capture=d", "--capture-max-size=0"], "--capture-max-size"),
    ],
)
def test_a_wrong_capture_flag_is_named(flags, cause):
    result = CliRunner().invoke(app, ["serve", "m", *flags])
    assert result.exit_code == EXIT_CANNOT_START
    assert cause in result.output


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = CliRunner().invoke(app, ["serve", "m"])
    assert result.exit_code == EXIT_CANNOT_START
    assert "specfleet[engine]" in result.output

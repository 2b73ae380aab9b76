"""What the launcher changes in vLLM's arguments and environment."""

import socket
from argparse import Namespace

import pytest

from specfleet_api import policy, settings
from specfleet_vllm import access, arguments, drain, failures
from specfleet_vllm.failures import StartupError


def test_the_names_copied_from_the_api_agree_with_it():
    copies = {
        access: ["API_KEY_ENV", "CONTROL_TOKEN_ENV"],
        arguments: ["HOST_ENV"],
        drain: ["RETIRE_S"],
        failures: ["EXIT_CANNOT_START", "EXIT_TRY_AGAIN"],
    }
    for module, names in copies.items():
        for name in names:
            assert getattr(module, name) == getattr(settings, name)
    assert arguments.POLICY_ENV == policy.POLICY_ENV


def test_the_environment_turns_off_usage_reports_and_the_rust_front_end():
    environ = {"VLLM_NO_USAGE_STATS": "0", "VLLM_USE_RUST_FRONTEND": "auto", "SPECFLEET_HOST": "127.0.0.9"}
    arguments.prepare_environment(environ)
    expected = {"VLLM_NO_USAGE_STATS": "1", "VLLM_USE_RUST_FRONTEND": "0", "VLLM_HOST_IP": "127.0.0.9"}
    assert expected.items() <= environ.items()
    with pytest.raises(StartupError, match="Rust"):
        arguments.prepare_environment({"VLLM_USE_RUST_FRONTEND": "1"})


@pytest.mark.parametrize(
    "flags", [{"grpc": True}, {"grpc_port": 0}, {"api_server_count": 2}, {"data_parallel_multi_port_external_lb": True}]
)
def test_a_server_that_the_middleware_would_not_guard_is_refused(flags):
    with pytest.raises(StartupError, match=next(iter(flags)).replace("_", "-")):
        arguments.keep_one_server(Namespace(**{"headless": False, "api_server_count": None} | flags))


@pytest.mark.parametrize(
    ("flag", "environ"),
    [
        (["right"], {"SPECFLEET_API_KEY": "wrong"}),
        (None, {"SPECFLEET_API_KEY": "right", "VLLM_API_KEY": "wrong"}),
        (None, {"VLLM_API_KEY": "right"}),
    ],
)
def test_the_api_key_is_taken_away_from_vllm(flag, environ):
    args = Namespace(api_key=flag, require_api_key=True)
    keys = arguments.take_api_keys(args, environ)
    assert keys.admit("Bearer right") and not keys.admit("Bearer wrong")
    assert (args.api_key, environ) == (None, {})


@pytest.mark.parametrize(
    ("environ", "required", "words"),
    [({}, True, "needs a key"), ({"SPECFLEET_API_KEY": ""}, False, "empty"), ({"VLLM_API_KEY": "é"}, False, "ASCII")],
)
def test_a_missing_or_unusable_key_never_gives_an_open_server(environ, required, words):
    with pytest.raises(StartupError, match=words):
        arguments.take_api_keys(Namespace(api_key=None, require_api_key=required), environ)


def test_the_wildcard_address_takes_every_family_that_the_machine_has():
    assert arguments.address_to_bind("127.0.0.9") == "127.0.0.9"
    assert arguments.address_to_bind("0.0.0.0") == ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")


def test_a_bad_starting_policy_names_its_variable():
    with pytest.raises(StartupError, match=r"SPECFLEET_POLICY: .* is not a policy"):
        arguments.starting_policy({"SPECFLEET_POLICY": "4"})

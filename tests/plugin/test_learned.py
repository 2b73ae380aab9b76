"""Which draft a pod, or a group of pods, starts with when it is given a learned one."""

import json
import os
import select
import socket
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy
import pytest
from safetensors.numpy import save_file

from specfleet_cli.cluster.ports import free_ports
from specfleet_store.drafts import CARD, DRAFTS
from specfleet_vllm.failures import EXIT_TRY_AGAIN, StartupError
from specfleet_vllm.learned import learned_config
from tests.support.s3 import client_environment

NAME = "0123456789abcdef/v2"
BASE = {"model": "org/base", "revision": "abc", "quantization": "fp8", "num_speculative_tokens": 4}

RANK = """
import json, signal, sys
from argparse import Namespace
from specfleet_vllm.failures import explain
from specfleet_vllm.learned import learned_config

signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
try:
    with learned_config({"model": "org/base"}, Namespace(**json.loads(sys.argv[1]))) as config:
        print("learned" if config else "base", file=sys.stderr, flush=True)
        signal.pause()
except Exception as error:
    sys.exit(explain(error).exit_status)
"""


@pytest.fixture
def version(tmp_path):
    folder = tmp_path / "store" / DRAFTS / NAME
    folder.mkdir(parents=True)
    save_file({"weight": numpy.zeros(64)}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / CARD).write_text("{}")
    return folder


@pytest.fixture
def args(tmp_path, version):
    return Namespace(capture=str(tmp_path / "store"), learned_draft=NAME, nnodes=1)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def test_a_copy_takes_the_place_of_the_base_for_as_long_as_the_server_runs(args, version, scratch):
    with learned_config(BASE, args) as config:
        copy = Path(config.pop("model"))
        assert config == {"method": "draft_model", "quantization": "fp8", "num_speculative_tokens": 4}
        assert copy.parent == scratch
        assert (copy / "model.safetensors").read_bytes() == (version / "model.safetensors").read_bytes()
    assert not copy.exists()


@pytest.mark.parametrize(
    ("file", "size_bytes", "words"),
    [
        (CARD, None, "has no learned draft"),
        ("model.safetensors", None, "model.safetensors"),
        ("model.safetensors", 200, "SafetensorError"),
        ("config.json", 5, "JSONDecodeError"),
    ],
)
def test_the_base_serves_in_place_of_a_damaged_version(args, version, scratch, capsys, file, size_bytes, words):
    if size_bytes:
        os.truncate(version / file, size_bytes)
    else:
        (version / file).unlink()
    with learned_config(BASE, args) as config:
        assert (config, list(scratch.iterdir())) == (None, [])
    assert words in capsys.readouterr().out


def test_the_base_serves_if_the_store_hangs(args, monkeypatch, scratch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name, value in client_environment(f"http://127.0.0.1:{silent.getsockname()[1]}").items():
            monkeypatch.setenv(name, value)
        args.capture = "s3://bucket/prefix"
        with learned_config(BASE, args, limit_s=0.01) as config:
            assert config is None
        assert select.select([silent], [], [])[0]  # The client has read its variables, so they may be put back.
    assert "took over 0.01 s" in capsys.readouterr().out


@pytest.mark.parametrize("config", [None, {"method": "ngram"}, {"model": "ngram"}, BASE | {"method": "eagle3"}])
def test_only_a_draft_model_is_replaced(args, config):
    with learned_config(config, args) as replaced:
        assert replaced is None


def test_a_bad_name_is_refused(args):
    args.learned_draft = "../samples"
    with pytest.raises(StartupError, match="--learned-draft must be like"), learned_config(BASE, args):
        pass


@pytest.fixture
def start_rank(args, tmp_path):
    ranks = []
    group = {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": free_ports(1)[0] - 1}

    def start(rank, has_version):
        fields = vars(args) | group | {"node_rank": rank} | ({} if has_version else {"capture": str(tmp_path)})
        command = [sys.executable, "-c", RANK, json.dumps(fields)]
        ranks.append(subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, stderr=subprocess.PIPE))
        return ranks[-1]

    yield start
    for rank in ranks:
        rank.kill()
        rank.communicate()


@pytest.mark.parametrize(("leader_has_version", "choice"), [(True, b"learned\n"), (False, b"base\n")])
def test_a_worker_follows_its_leaders_choice_and_stops_with_it(start_rank, leader_has_version, choice):
    worker = start_rank(1, has_version=True)
    leader = start_rank(0, leader_has_version)
    assert (leader.stderr.readline(), worker.stderr.readline()) == (choice, choice)
    leader.kill()
    assert worker.wait() == 0


def test_a_worker_that_lacks_its_leaders_draft_tries_again(start_rank):
    assert start_rank(0, has_version=True).stderr.readline() == b"learned\n"
    assert start_rank(1, has_version=False).wait() == EXIT_TRY_AGAIN
    assert start_rank(1, has_version=True).stderr.readline() == b"learned\n"

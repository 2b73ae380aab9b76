"""A damaged file is read or refused in the reader's own words. Nothing else is raised."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from specfleet_api.generation import Chat, InvalidRequest, Message
from specfleet_api.settings import StartupError
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.prompts import read_prompts
from specfleet_cli.plan.errors import PlanError
from specfleet_cli.plan.manifest import read_manifest
from specfleet_engine.checkpoint.weights import Weights
from specfleet_engine.models.head_readers import read_head_config
from specfleet_engine.models.hf_config import read_config
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import checkpoint
from tests.support.gguf import convert
from tests.support.head_training import Eagle, Medusa, save_target
from tests.support.mutations import damaged, mutated, seeded
from tests.support.paths import ROOT
from tests.support.tiny_models import save_model

EXAMPLES = [path.read_bytes() for path in sorted((ROOT / "examples").glob("*.yaml"))]
RESOURCES = [document for data in EXAMPLES for document in yaml.safe_load_all(data)]
PROMPTS = [
    {"prompt": "a", "group": "g"},
    {"turns": ["a", "b"]},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]},
    [{"conversations": [{"from": "human", "value": "a"}]}],
]


def corrupted_json(*values):
    """The bytes of one of these JSON values, with either its structure or its bytes damaged."""
    return mutated(*values).map(as_json) | damaged(*map(as_json, values))


def as_json(value):
    return json.dumps(value).encode()


@seeded(400)
@given(corrupted_json(*RESOURCES) | damaged(*EXAMPLES))
def test_any_manifest(data):
    try:
        assert all(found.spec.target.model for found in read_manifest(data))
    except PlanError as error:
        assert str(error)


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.json", "prompts.txt"])
@seeded(200)
@given(data=corrupted_json(*PROMPTS))
def test_any_prompt_file(tmp_path, name, data):
    path = tmp_path / name
    path.write_bytes(data)
    try:
        assert all(prompt.messages for prompt in read_prompts(path))
    except BenchError as error:
        assert name in str(error)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@seeded(300)
@given(data=st.data())
def test_any_model_config(tiny, tmp_path, name, data):
    (tmp_path / "config.json").write_bytes(Path(tiny.target, "config.json").read_bytes())
    (tmp_path / name).write_bytes(data.draw(corrupted_json(json.loads(Path(tiny.target, name).read_text()))))
    try:
        config = read_config(tmp_path)
        assert min(config.layers, config.heads, config.kv_heads, config.head_dim, config.vocabulary) > 0
    except StartupError as error:
        assert name in str(error)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@seeded(150)
@given(data=st.data())
def test_any_tokenizer(tiny, tmp_path, name, data):
    shutil.copytree(tiny.target, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / name).write_bytes(data.draw(corrupted_json(json.loads(Path(tiny.target, name).read_text()))))
    try:
        tokenizer = Tokenizer(tmp_path)
        for prompt in ("Once upon", Chat((Message("user", "Größe"),))):
            tokenizer.decode(tokenizer.encode(prompt))
    except (StartupError, InvalidRequest) as error:
        assert str(error)


@pytest.mark.parametrize("kind", ["eagle3", "medusa"])
def test_any_config_of_a_head(tmp_path, kind):
    target = read_config(Path(save_target(tmp_path / "target")))
    head = Medusa() if kind == "medusa" else Eagle(torch.zeros(target.vocabulary, target.hidden), torch.arange(100))
    path = Path(head.save(tmp_path / "head"), "config.json")
    assert read_head_config(path.parent, kind, target)

    @seeded(200)
    @given(corrupted_json(json.loads(path.read_text())))
    def read(data):
        path.write_bytes(data)
        try:
            assert read_head_config(path.parent, kind, target).weight_bytes(torch.float32, False) > 0
        except StartupError as error:
            assert "config.json" in str(error)

    read()


@pytest.fixture(scope="module")
def checkpoints(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    convert(tiny.target, root / "draft.gguf", "Q8_0")
    return {
        "gguf": root / "draft.gguf",
        "safetensors": Path(save_model(root / "whole"), "model.safetensors"),
        "index": Path(save_model(root / "shards", shard_size="100KB"), "model.safetensors.index.json"),
    } | {
        case: Path(checkpoint(tmp_path_factory.mktemp(case), case)[0], "config.json") for case in ("awq", "nf4-double")
    }


@pytest.mark.parametrize("kind", ["gguf", "safetensors", "index", "awq", "nf4-double"])
@seeded(100)
@given(data=st.data())
def test_any_header_of_weights(checkpoints, kind, data):
    path = checkpoints[kind]
    whole = path.read_bytes()
    model = path if kind == "gguf" else path.parent
    header = damaged(whole[:1000]).map(lambda head: head + whole[1000:])
    path.write_bytes(data.draw(header if path.suffix != ".json" else corrupted_json(json.loads(whole))))
    try:
        config = read_config(model)
        weights = Weights(model, torch.float32)
        shape = (config.hidden, config.intermediate)
        assert weights.read("model.norm.weight", config.hidden).shape == (config.hidden,)
        packed = weights.read_quantised("model.layers.0.mlp.down_proj", *shape)
        if packed:
            assert packed.values().shape == shape
    except StartupError as error:
        assert str(error)
    finally:
        path.write_bytes(whole)

"""vLLM's own parser reads the rendered flags and those that `vllm.args` allows. No model is loaded."""

import json
import subprocess

import pytest

from specfleet_cli.cluster.agent.environment import expand
from specfleet_operator.observe.snapshot import WorkerGroup
from specfleet_operator.render.worker_groups import stateful_set
from tests.support import vllm
from tests.support.rendering import template
from tests.support.vllm_specs import ACCEPTED, ALLOWED_FLAGS

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.vllm]

PARSE = """
import json, socket, sys
from specfleet_vllm.arguments import parse
from vllm.config.cache import CacheDType
from vllm.config.quantization import ONLINE_QUANT_SHORTHAND_NAMES
from vllm.multimodal.media import MediaConnector

parsed = {name: vars(parse(args)[1]) for name, args in json.load(sys.stdin).items()}
parsed["formats"] = [*CacheDType.__args__, *ONLINE_QUANT_SHORTHAND_NAMES]
connector = MediaConnector(allowed_media_domains=parsed["defaults"]["allowed_media_domains"])
with socket.create_server(("127.0.0.1", 0)) as server:
    try:
        connector.fetch_image(f"http://127.0.0.1:{server.getsockname()[1]}/a.png")
    except Exception as error:
        parsed["fetch"] = str(error)
print(json.dumps(parsed, default=str))
"""
VARIABLES = {"VLLM_HOST_IP": "127.0.0.9", "SPECFLEET_NODE_RANK": "2"}


def arguments(pod):
    return [expand(arg, VARIABLES) for arg in pod["spec"]["containers"][0]["args"]]


@pytest.fixture(scope="module")
def parsed():
    """What vLLM makes of each accepted spec, of a worker, and of all allowed flags at once."""
    pods = {name: template(**{"device": "cuda", "draft": None} | spec) for name, spec in ACCEPTED.items()}
    leader = {"metadata": {"name": "a", "namespace": "team", "uid": "a"}, "status": {"podIP": "127.0.0.9"}}
    pods["worker"] = stateful_set(WorkerGroup(leader, pods["every-field"]))["spec"]["template"]
    commands = {name: arguments(pod) for name, pod in pods.items()}
    commands["allowed"] = [*commands["defaults"], *ALLOWED_FLAGS]
    done = subprocess.run(
        [vllm.python(), "-c", PARSE], input=json.dumps(commands), env=vllm.variables(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def picked(found, expected):
    return {name: found[name] for name in expected}


def test_each_field_arrives_with_its_meaning(parsed):
    expected = {
        "model": "org/model",
        "served_model_name": ["org/model", "chat"],
        "revision": "v2",
        "max_model_len": 4096,
        "dtype": "float16",
        "quantization": "fp8_per_channel",
        "tensor_parallel_size": 4,
        "pipeline_parallel_size": 3,
        "nnodes": 3,
        "node_rank": 0,
        "master_addr": "127.0.0.9",
        "headless": False,
        "speculative_config": {
            "model": "org/small",
            "revision": "v3",
            "quantization": "fp8_per_channel",
            "num_speculative_tokens": 6,
        },
        "kv_cache_memory_bytes": 3 * 2**30,
        "gpu_memory_utilization": 0.8,
        "kv_cache_dtype": "int8_per_token_head",
        "kv_cache_dtype_skip_layers": ["0", "31"],
        "enable_prefix_caching": False,
        "kv_offloading_size": 1.5,
        "max_num_seqs": 64,
        "max_num_batched_tokens": 2048,
        "otlp_traces_endpoint": "http://otel.monitoring:4317",
        "require_api_key": True,
        "reasoning_parser": "qwen3",
        "enforce_eager": True,
    }
    assert picked(parsed["every-field"], expected) == expected
    assert parsed["worker"] == parsed["every-field"] | {"headless": True, "node_rank": 2}


def test_the_defaults(parsed):
    expected = {
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 16},
        "trust_remote_code": False,
        "max_model_len": None,
        "kv_cache_memory_bytes": None,
    }
    assert picked(parsed["defaults"], expected) == expected
    assert (parsed["cpu"]["kv_cache_memory_bytes"], parsed["cpu"]["max_model_len"]) == (2 * 2**30, -1)


def test_a_client_cannot_have_a_url_fetched(parsed):
    assert "send media as a data: URL" in parsed["fetch"]


def test_vllm_knows_each_format(parsed):
    formats = {parsed[name][key] for name in ACCEPTED for key in ("kv_cache_dtype", "quantization")} - {None}
    assert len(formats) == 5 and formats <= set(parsed["formats"])


def test_an_allowed_flag_sets_only_the_setting_of_its_own_name(parsed):
    """So none is taken as the abbreviation of another, and none overrides a field of the spec."""
    own = {flag.partition("=")[0].removeprefix("--").removeprefix("no-").replace("-", "_") for flag in ALLOWED_FLAGS}
    changed = {name for name, value in parsed["allowed"].items() if value != parsed["defaults"][name]}
    assert changed <= own <= parsed["allowed"].keys()
    rendered = {name for name, value in parsed["every-field"].items() if value != parsed["defaults"][name]}
    assert own & rendered == {"reasoning_parser", "enforce_eager"}

"""The requests that pods get where their spec sets none."""

import pytest
from kubernetes.utils import parse_quantity as oracle

from specfleet_api.settings import CPU_REQUEST_ENV
from specfleet_operator.kube.manifests import parse_quantity
from tests.support.rendering import children

GIB = 2**30


def container(key="Deployment", **spec):
    return children(**spec)[key]["spec"]["template"]["spec"]["containers"][0]


def requests(key="Deployment", **spec):
    return {name: oracle(amount) for name, amount in container(key, **spec)["resources"]["requests"].items()}


@pytest.mark.parametrize("key", ["Deployment", "gateway/Deployment", "draft/Deployment"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_pod_asks_for_cpu_and_memory_that_a_node_of_4_cores_and_16_gib_has(key, device):
    target = {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
    asked = requests(key, target=target, device=device, gateway={}, draft={"model": "org/small", "pool": {}})
    assert 0 < asked["cpu"] <= 2
    assert 0 < asked["memory"] <= 8 * GIB


@pytest.mark.parametrize(
    ("model", "file_bytes"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 0.27e9),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 3.4e9),
        ("meta-llama/Llama-3.1-8B-Instruct", 16.1e9),
        ("Qwen/Qwen2.5-7B-Instruct-1M", 15.2e9),
        ("Qwen/Qwen3-30B-A3B", 61.1e9),
        ("Qwen/Qwen3-32B-FP8", 34.3e9),
        ("Qwen/Qwen2.5-72B-Instruct-AWQ", 41.6e9),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", 93.4e9),
    ],
)
def test_a_pod_asks_for_about_the_disk_that_its_download_takes(model, file_bytes):
    asked = requests(target={"model": model}, draft=None)["ephemeral-storage"]
    assert 0.97 * file_bytes <= asked <= 1.25 * file_bytes + 2 * GIB


def test_a_draft_adds_to_the_disk_and_a_pod_that_downloads_nothing_asks_for_little():
    def disk(key="Deployment", **spec):
        return requests(key, **{"target": {"model": "org/a-8B"}} | spec)["ephemeral-storage"]

    assert disk() >= disk(draft=None) + 2 * GIB
    assert disk(draft={"model": "org/a-1B", "pool": {}}) == disk(draft=None)
    assert disk("draft/Deployment", draft={"model": "org/a-1B", "pool": {}}) == 3 * GIB
    assert disk(modelCache={"claimName": "models"}) == disk(target={"model": "/models/a-8B"}) == GIB


def test_memory_follows_the_weights_on_a_cpu_and_the_host_tier_anywhere():
    def memory(**spec):
        return requests(**{"target": {"model": "org/a-8B"}, "draft": None} | spec)["memory"]

    assert memory(kvCache={"size": "10Gi"}) > 16e9 + 10 * GIB
    assert memory(target={"model": "org/a-8B", "dtype": "float32"}) > 32e9
    assert 8e9 < memory(target={"model": "org/a-8B", "quantization": "int8"}) < 16e9
    assert memory(device="cuda", kvCache={"hostOffload": {"size": "8Gi"}}) == memory(device="cuda") + 8 * GIB


@pytest.mark.parametrize(
    ("spec", "open_requests", "cores"),
    [
        ({}, {"cpu", "memory", "ephemeral-storage"}, "2"),
        ({"target": {"model": "a", "tensorParallel": 8, "nodes": 2}}, {"cpu", "memory", "ephemeral-storage"}, "8"),
        ({"resources": {"requests": {"cpu": "2500m"}, "limits": {"memory": "1Gi"}}}, {"cpu", "ephemeral-storage"}, "3"),
        ({"resources": {"limits": {"cpu": 1}}}, {"memory", "ephemeral-storage"}, None),
        ({"resources": {"requests": {"cpu": 0}}}, {"cpu", "memory", "ephemeral-storage"}, None),
    ],
)
def test_what_the_spec_sets_wins_and_the_engine_is_told_its_cores(spec, open_requests, cores):
    made = container(**spec)
    assert made["resources"]["requests"].keys() == open_requests
    assert {variable["name"]: variable.get("value") for variable in made["env"]}.get(CPU_REQUEST_ENV) == cores


@pytest.mark.parametrize("quantity", [2, "0.5", "500m", "8Gi", "1.5G", "3k", "1e3", "2E", "100u", ".5"])
def test_quantities_are_read_as_the_kubernetes_client_reads_them(quantity):
    assert parse_quantity(quantity) == oracle(quantity)


def test_room_for_adapters_is_asked_for_whatever_the_list_holds():
    model = {"model": "meta-llama/Llama-3.1-8B-Instruct"}
    without, empty = (requests(target=model | more, device="cuda") for more in ({}, {"adapters": []}))
    slots_bytes = 4 * 320 * 2**20  # Its layers' matrices have 2,621,440 inputs and outputs in all.
    for name in ("memory", "ephemeral-storage"):
        assert abs(empty[name] - without[name] - slots_bytes) < GIB
    assert requests(target=model | {"adapters": [{"name": "sql", "model": "org/sql-70B"}]}, device="cuda") == empty

import json

import pytest
import yaml

from specfleet_cli.plan.errors import PlanError
from specfleet_cli.plan.manifest import read_manifest
from tests.support.paths import ROOT
from tests.support.plan import resource

TEXT = """\
apiVersion: specfleet.dev/v1alpha1
kind: SpeculativeDeployment
metadata: {name: chat, labels: {team: a}}
spec:
  target:
    model: org/model  # modèle
  kvCache: {size: 2Gi}
"""
SERVICE = "apiVersion: v1\nkind: Service\nmetadata: {name: other}\n"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        f"{SERVICE}op: =\n---\n\ufeff{TEXT}".encode(),
        f"# head\n---\n{SERVICE}---\n# nothing\n---\n{TEXT}...\n---\n".encode(),
        f"{TEXT}  draft:\n  speculation:\nstatus: {{replicas: 1}}\n".encode(),
        TEXT.replace("{size: 2Gi}", "{<<: {size: 1Gi}, size: 2Gi}").encode(),
        json.dumps({"kind": "List", "items": [yaml.safe_load(SERVICE), yaml.safe_load(TEXT)]}).encode(),
        json.dumps(yaml.safe_load(TEXT), indent="\t").encode(),
    ],
)
def test_a_resource_is_read_however_it_was_saved(data):
    ((name, spec, _),) = read_manifest(data)
    assert (name, spec.target.model, spec.kv_cache.size, spec.draft) == ("chat", "org/model", "2Gi", None)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_read(path):
    assert [found.name for found in read_manifest(path.read_bytes())]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"kvcache": {}}, "spec.kvcache is not a field (did you mean spec.kvCache?)"),
        ({"kv_cache": {}}, "did you mean spec.kvCache?"),
        ({"draft": {"model": "d", "pool": {"replica": 2}}}, "did you mean spec.draft.pool.replicas?"),
        ({"tensorParallel": 2}, "did you mean spec.target.tensorParallel?"),
        ({"batching": {"zzz": 1}}, "spec.batching.zzz is not a field (those here are maxSequences, maxTokens)"),
        ({"kvCache": {"size": "2GB"}}, "spec.kvCache.size must be written like 2Gi or 2G, not '2GB'"),
        ({"kvCache": {"dtype": "fp16"}}, "spec.kvCache.dtype is 'fp16': it should be 'auto', 'fp8'"),
        ({"replicas": "2"}, "spec.replicas is '2': it should be a valid integer"),
        ({"draft": {}}, "spec.draft.model is required"),
        ({"draft": "org/draft"}, "spec.draft is 'org/draft': it should be an object"),
        ({"resources": {"limits": {"cpu": 0.5}}}, "spec.resources.limits.cpu must be a whole number or a string"),
        ({"resources": {"limits": {"nvidia.com/gpu": 1}}}, "spec.resources: only cpu, memory"),
        ({"resources": {"limits": {"memory": "8GB"}}}, "spec.resources: limits.memory is '8GB'; write a quantity"),
        (
            {"gateway": {"resources": {"requests": {"memory": "512m"}}}},
            "gateway.resources: requests.memory is under 1Mi",
        ),
        (
            {"kvCache": {"hostOffload": {"size": "9Gi"}}, "resources": {"limits": {"memory": "8Gi"}}},
            "lower those sizes",
        ),
        ({"vllm": {"args": ["--enforce-eager"]}}, "vLLM"),
        ({"target": {"model": "m", "pipelineParallel": 2}}, "pipelineParallel"),
        ({"speculation": {"maxK": 2}}, "spec.speculation: k must not be above maxK"),
        (
            {"target": {"model": "m", "nodes": 2}},
            "spec.target: tensorParallel times pipelineParallel must be a multiple of nodes",
        ),
        ({"kvCache": {"eviction": {"policy": "H2O"}}}, "spec.kvCache.eviction: eviction needs either budget or ratio"),
        ({"kvCache": {"fullPrecisionLayers": [0]}}, "spec.kvCache: fullPrecisionLayers needs a quantised dtype"),
    ],
)
def test_a_wrong_field_is_named(more, message):
    with pytest.raises(PlanError) as error:
        read_manifest(yaml.safe_dump(resource({"target": {"model": "m"}} | more)).encode())
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no SpeculativeDeployment"),
        (SERVICE, "holds no SpeculativeDeployment, only Service"),
        (TEXT.replace("apiVersion: ", "apiVersion:\xa0"), "line 1 has a no-break space"),
        ("some words", "must be a Kubernetes object"),
        (TEXT.replace("Deployment", "Deploymnt"), "kind must be SpeculativeDeployment, not 'SpeculativeDeploymnt'"),
        (TEXT.replace("specfleet.dev", "specfleet.io"), "apiVersion must be specfleet.dev/v1alpha1"),
        (TEXT.replace("spec:", "specs:"), "specs is not a field (did you mean spec?)"),
        (TEXT.replace("name: chat, ", ""), "metadata.name is required"),
        (TEXT.replace("name: chat", "name: My_Chat"), "metadata.name must be at most 63 lower-case"),
        ("```yaml\n" + TEXT, "line 1 is not valid YAML: found character that cannot start any token, at '```yaml'"),
        (TEXT + "  kvCache: {dtype: fp8}\n", "line 8: kvCache is given twice"),
        (TEXT.replace("  kvCache", "\tkvCache"), "indent with spaces"),
        (TEXT + "  podTemplate: &own {spec: *own}\n", "an anchor holds itself"),
        (TEXT + "  image: 2026-13-45\n", "needs quotes"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "over 1,000,000"),
    ],
)
def test_a_wrong_file_is_explained(text, message):
    with pytest.raises(PlanError) as error:
        read_manifest(text.encode())
    assert message in str(error.value)


def test_another_encoding_is_explained():
    with pytest.raises(PlanError, match="save it as UTF-8"):
        read_manifest(TEXT.encode("cp1252"))


def test_a_syntax_error_in_utf_16_quotes_its_line():
    with pytest.raises(PlanError, match=r"line 7 .* at '\\tkvCache: \{size: 2Gi\}'"):
        read_manifest(TEXT.replace("  kvCache", "\tkvCache").replace("\n", "\r\n").encode("utf-16"))

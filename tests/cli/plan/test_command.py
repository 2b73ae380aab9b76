import json

import pytest
import yaml

from tests.support.paths import ROOT
from tests.support.plan import llama, resource


def selecting(product):
    return {"podTemplate": {"spec": {"nodeSelector": {"nvidia.com/gpu.product": product}}}}


def test_the_text_has_the_figures_of_the_json_and_calls_them_predictions(run, plan):
    flags = "--gpu=l40s", "--price=2", "--load=4"
    text = run(llama(), *flags).stdout
    predicted = plan(llama(), *flags)
    (speed,) = predicted["loads"]
    assert text.startswith("These are predictions") and "chat: predicted to fit" in text
    for size in ("weight_bytes", "draft_bytes", "kv_bytes", "total_bytes"):
        assert f"{predicted['engine']['memory'][size]:,}" in text
    assert all(f"{d['speedup']:.2f}x ({d['break_even']:.0%})" in text for d in speed["depths"])
    assert f"{speed['cost_per_million']:.3f}" in text


def test_without_a_draft_no_gain_is_claimed(run):
    assert "No speed-up is predicted" in run(llama(draft=None), "--gpu=H100").stdout


def test_every_resource_is_planned_unless_one_is_named(run):
    text = yaml.safe_dump_all([resource(llama(), "small"), resource(llama("70b"), "large")])
    both, one = (run(text, "--gpu=H100", "--json", *flags) for flags in ([], ["--name=small"]))
    assert [(p["name"], p["fits"]) for p in json.loads(both.stdout)["predictions"]] == [
        ("small", True),
        ("large", False),
    ]
    assert (both.exit_code, one.exit_code) == (3, 0)


def test_each_resource_is_planned_for_its_own_runtime(run):
    text = yaml.safe_dump_all([resource(llama(), "bundled"), resource(llama(runtime="vLLM"), "stock")])
    predictions = json.loads(run(text, "--gpu=H100", "--json").stdout)["predictions"]
    assert [(each["runtime"], bool(each["loads"])) for each in predictions] == [("Specfleet", True), ("vLLM", False)]
    assert set(predictions[0]) < set(predictions[1])


def test_the_gpu_comes_from_a_flag_or_else_the_node_selector(plan):
    spec = llama(**selecting("NVIDIA-H200"))
    assert [plan(spec, *flags)["engine"]["hardware"]["name"] for flags in ([], ["--gpu=b200"])] == ["H200", "B200"]


def test_any_gpu_can_be_described(plan):
    described = plan(llama(**selecting("Other")), "--memory=81559Mi", "--bandwidth=3350", "--tflops=989")
    assert described["loads"] == plan(llama(), "--gpu=H100")["loads"]


@pytest.mark.parametrize(
    ("example", "flags", "worker"),
    [
        ("llama-70b", ["--target-config=70b", "--draft-config=8b", "--gpu=H100"], None),
        ("draft-pool", ["--target-config=8b", "--draft-config=1b", "--gpu=H100", "--draft-gpu=L4"], "L4"),
    ],
)
def test_the_gated_examples_fit_given_their_configs(run, plan, example, flags, worker):
    text = (ROOT / f"examples/{example}.yaml").read_text()
    predicted = plan(text, *flags)
    assert predicted["fits"] and (predicted["draft_worker"] and predicted["draft_worker"]["hardware"]["name"]) == worker
    assert ("a draft worker, on one L4" in run(text, *flags).stdout) == bool(worker)


@pytest.mark.parametrize(
    ("spec", "flags", "message"),
    [
        (llama(), "", "no GPU is named; name one of L4,"),
        (llama(), "--gpu=T4 --memory=16Gi", "the GPU 'T4' is not known"),
        (llama(), "--gpu=H100 --name=other", "no resource named 'other', only chat"),
        (llama(), "--gpu=H100 --context=9000", "at most 8192 tokens"),
        (llama(), "--gpu=H100 --load=300", "runs at most 256 sequences"),
        (llama(), "--gpu=H100 --draft-gpu=L4", "--draft-gpu needs a draft pool"),
        (llama(), "--gpu=H100 --link=10", "--link needs tensorParallel"),
        (llama(), "--file=missing.yaml", "cannot read missing.yaml: No such file"),
        (llama(device="cpu"), "--gpu=H100", "--gpu needs a resource with device cuda"),
        (llama(device="cpu", resources={"limits": {"memory": "512m"}}), "", "such as 512Mi"),
        (llama(ranks=3), "--gpu=H100", "the sizes that would are 1, 2, 4, 8, 16, 32"),
        (llama("/no/such"), "--gpu=H100", "'/no/such' is not a folder"),
        (llama(kvCache={"dtype": "fp8", "fullPrecisionLayers": [32]}), "--gpu=H100", "layer 32 cannot stay"),
        ({"target": {"model": "8b", "maxModelLen": 200000}}, "--gpu=H100", "maxModelLen is 200000, but the model has"),
    ],
)
def test_a_plan_that_cannot_be_made_is_explained(run, spec, flags, message):
    result = run(spec, *flags.split())
    assert result.exit_code == 1 and message in result.stderr and not result.stdout


@pytest.mark.parametrize("flag", ["--acceptance=70", "--acceptance=nan", "--price=inf", "--bandwidth=0", "--memory=80"])
def test_an_impossible_figure_is_refused(run, flag):
    result = run(llama(), "--gpu=H100", flag)
    assert result.exit_code == 2 and flag.partition("=")[0][2:] in result.stderr


def test_the_gpu_is_also_read_from_the_node_label_of_gke(plan):
    template = {"spec": {"nodeSelector": {"cloud.google.com/gke-accelerator": "nvidia-tesla-a100"}}}
    assert plan(llama(podTemplate=template))["engine"]["hardware"]["name"] == "A100-40GB"

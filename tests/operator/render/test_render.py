import pytest

from specfleet_cli.cluster.agent.environment import expand
from specfleet_operator.kube.manifests import digest
from specfleet_operator.kube.platform import Platform
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.render.layout import LAYOUT
from specfleet_operator.render.pod import pod_settings
from tests.support.operator import resource
from tests.support.rendering import children, template


def container(**spec):
    return template(**spec)["spec"]["containers"][0]


GPU_SPEC = {"device": "cuda", "hubTokenSecret": "hub", "kvCache": {"size": "1Gi"}}


def test_the_templates_change_only_with_their_layout():
    """Without a new `LAYOUT`, a change restarts every pod when the operator is upgraded. See `render/layout.py`."""
    spec = GPU_SPEC | {"apiKeySecret": "key", "modelCache": {"claimName": "models"}}
    made = children(**spec, gateway={}, draft={"model": "org/small", "pool": {}})
    templates = [child["spec"]["template"] for child in made.values() if child["kind"] == "Deployment"]
    assert (LAYOUT, digest([template(**spec), *templates])) == ("4", "e1741228b00a2da2")


@pytest.mark.parametrize(
    "change",
    [
        {"replicas": 3, "slo": {"timeToFirstToken": "1s", "timePerOutputToken": "20ms"}},
        {"podTemplate": {}},
        {"gateway": {}},
    ],
)
def test_a_change_that_engines_do_not_see_keeps_the_template(change):
    assert template(**GPU_SPEC | change) == template(**GPU_SPEC)


@pytest.mark.parametrize(
    "change",
    [
        {"kvCache": {"size": "2Gi"}},
        {"apiKeySecret": "key"},
        {"rollout": {"unrouteDelay": "1m3s", "drainTimeout": "29m"}},
        {"modelCache": {"claimName": "models"}},
        {"podTemplate": {"metadata": {"annotations": {"restart": "1"}}}},
    ],
)
def test_a_change_that_engines_see_changes_the_settings_digest(change):
    assert pod_settings(resource(**GPU_SPEC | change).spec) != pod_settings(resource(**GPU_SPEC).spec)


def test_a_child_counts_as_made_if_the_deployment_lists_it_or_every_resource_has_it():
    assert [kind for kind in children() if not Observation().made_before(kind)] == [
        "pods/Service",
        "PodDisruptionBudget",
    ]
    assert all(Observation(children=children()).made_before(kind) for kind in children())


def test_shared_memory_and_the_model_cache_are_mounted():
    spec = template(modelCache={"claimName": "models"})["spec"]
    volumes = {volume.pop("name"): volume for volume in spec["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in spec["containers"][0]["volumeMounts"]}
    assert mounts["/dev/shm"] == {"emptyDir": {"medium": "Memory"}}
    assert mounts["/cache"] == {"persistentVolumeClaim": {"claimName": "models"}}


def test_no_probe_limits_how_long_a_model_loads():
    probes = {name: probe["httpGet"]["path"] for name, probe in container().items() if name.endswith("Probe")}
    assert probes == {"startupProbe": "/livez", "livenessProbe": "/livez", "readinessProbe": "/health"}


def test_every_engine_setting_of_the_spec_reaches_the_command():
    made = children(
        target={"model": "org/big", "revision": "v2", "maxModelLen": 512, "dtype": "float32", "quantization": "fp8"},
        draft={"model": "org/small", "revision": "v3", "quantization": "none"},
        kvCache={"size": "1Gi", "memoryFraction": 0.5, "dtype": "fp8"},
        batching={"maxSequences": 3, "maxTokens": 64},
    )
    args = made["Deployment"]["spec"]["template"]["spec"]["containers"][0]["args"]
    variables = {key.partition(".")[0]: value for key, value in made["ConfigMap"]["data"].items()}
    assert " ".join(expand(arg, variables) for arg in args) == (
        "--host=0.0.0.0 --port=8000 --grpc-port=9000 --control-port=9001 --alias=chat --draft=org/small"
        " --draft-revision=v3 --draft-quantization=none --revision=v2 --dtype=float32"
        " --max-model-len=512 --device=cpu --max-k=32"
        " --kv-size=1Gi --memory-fraction=0.5 --max-sequences=3 --max-tokens=64 --kv-dtype=fp8"
        " --quantization=fp8 -- org/big"
    )


@pytest.mark.parametrize(
    ("kv_cache", "flags"),
    [
        ({"prefixCaching": True, "fullPrecisionLayers": []}, ""),
        ({"prefixCaching": False}, "--no-prefix-caching"),
        ({"dtype": "fp4", "fullPrecisionLayers": [-1, 0]}, "--kv-dtype=fp4 --full-precision-layers=-1,0"),
        ({"hostOffload": {"size": "8Gi", "dtype": "int8"}}, "--host-offload=8Gi --host-offload-dtype=int8"),
        ({"eviction": {"policy": "SnapKV", "budget": 4096}}, "--eviction=SnapKV --kv-budget=4096"),
        ({"eviction": {"policy": "H2O", "ratio": 0.25}}, "--eviction=H2O --kv-ratio=0.25"),
    ],
)
def test_each_kv_feature_reaches_the_command(kv_cache, flags):
    assert [arg for arg in container(kvCache=kv_cache)["args"] if arg not in container()["args"]] == flags.split()


@pytest.mark.parametrize(
    "live",
    [
        {"speculation": {"mode": "Fixed", "k": 9, "maxK": 9, "fallbackBelow": 0.5}},
        {"speculation": {"mode": "Disabled"}},
        {"replicas": 3, "autoscaling": {}, "control": "Advisory", "rollout": {"maxSurge": 2}},
    ],
)
def test_live_settings_stay_out_of_the_pod_template(live):
    assert children(**live) != children()
    assert template(**live) == template()


def test_a_model_name_cannot_expand_a_variable_or_pass_for_a_flag():
    args = container(target={"model": "--x=$(SPECFLEET_CONTROL_TOKEN)$$"})["args"]
    assert args[-2:] == ["--", "--x=$$(SPECFLEET_CONTROL_TOKEN)$$$$"]


def test_only_cuda_asks_for_a_gpu():
    resources = {"limits": {"memory": "8Gi"}, "requests": {"cpu": 2, "ephemeral-storage": 0}}
    assert container(resources=resources)["resources"] == resources
    assert container(resources=resources, device="cuda")["resources"]["limits"] == {
        "memory": "8Gi",
        "nvidia.com/gpu": 1,
    }


def test_a_pod_gets_no_credentials_but_those_made_for_it():
    spec = template(hubTokenSecret="hub", apiKeySecret="api")["spec"]
    secrets = [
        source for env in spec["containers"][0]["env"] if (source := env.get("valueFrom", {}).get("secretKeyRef"))
    ]
    assert secrets == [
        {"name": "chat-control", "key": "token"},
        {"name": "hub", "key": "HF_TOKEN"},
        {"name": "api", "key": "SPECFLEET_API_KEY"},
    ]
    assert (spec["automountServiceAccountToken"], spec["enableServiceLinks"]) == (False, False)


def test_a_new_token_replaces_the_pods_without_showing_in_them():
    assert template(token="u" * 32) != template()
    assert "u" * 32 not in str(template(token="u" * 32))


def test_a_stopping_pod_serves_on_until_the_service_has_let_go_of_it():
    for rollout, pause_s in (({}, 3), ({"unrouteDelay": "45s"}, 45), ({"unrouteDelay": "0s"}, 1)):
        made = children(rollout=rollout | {"drainTimeout": "1m"}, gateway={})
        for key in ("Deployment", "gateway/Deployment"):
            spec = made[key]["spec"]["template"]["spec"]
            assert spec["containers"][0]["lifecycle"] == {"preStop": {"sleep": {"seconds": pause_s}}}
            assert spec["terminationGracePeriodSeconds"] == 60 + pause_s


def test_by_default_a_reply_of_32k_tokens_at_20_a_second_outlasts_a_stop_and_a_hung_process_does_not():
    made = children(gateway={})
    for key in ("Deployment", "gateway/Deployment"):
        spec = made[key]["spec"]["template"]["spec"]
        assert spec["terminationGracePeriodSeconds"] > 32768 / 20
        for probe in ("startupProbe", "livenessProbe"):
            assert spec["containers"][0][probe]["terminationGracePeriodSeconds"] <= 30


CLAIM = {"modelCache": {"claimName": "models"}}
OWN_USER = {"podTemplate": {"spec": {"securityContext": {"runAsUser": 1000}}}}


@pytest.mark.parametrize(
    ("spec", "assigns_ids", "ids"),
    [
        ({}, False, {}),
        (CLAIM, False, {"fsGroup": 65532}),
        (CLAIM | {"podTemplate": {"spec": {"securityContext": {"fsGroup": 7}}}}, False, {"fsGroup": 7}),
        (OWN_USER, False, {"runAsUser": 1000, "runAsGroup": 65532}),
        (CLAIM, True, {}),
    ],
)
def test_a_pod_names_only_the_ids_that_it_needs_and_is_never_root(spec, assigns_ids, ids):
    context = template(observed=Observation(platform=Platform(assigns_ids)), **spec)["spec"]["securityContext"]
    assert {name: context[name] for name in context.keys() & {"runAsUser", "runAsGroup", "fsGroup"}} == ids
    assert context["runAsNonRoot"]

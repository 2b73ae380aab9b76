"""What is rendered for runtime vLLM. `test_vllm_flags.py` has vLLM itself read the flags."""

import json
from base64 import b64decode
from dataclasses import replace
from io import BytesIO
from zipfile import ZipFile

import pytest

from specfleet_api.resource import GPU, RuntimeName, Spec
from specfleet_api.vllm import OPTIONS, SWITCHES, VLLM_CPU_IMAGE, VLLM_IMAGE, is_allowed_flag
from specfleet_cli.cluster.agent.environment import expand
from specfleet_gateway.server.http_server import KEEP_ALIVE_S
from specfleet_operator.causes import Stall
from specfleet_operator.kube.names import PLAIN_DEPLOYMENT, PLUGIN_CONFIG_MAP, PLUGIN_VOLUME, child_key
from specfleet_operator.kube.platform import Platform
from specfleet_operator.observe.snapshot import Observation, WorkerGroup
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.state import PolicyState, UnloadState
from specfleet_operator.render.children import render
from specfleet_operator.render.images import ImagePolicy
from specfleet_operator.render.merge import merge
from specfleet_operator.render.pod import pod_settings
from specfleet_operator.render.worker_groups import stateful_set
from specfleet_operator.runtimes.registry import RUNTIMES
from specfleet_operator.validation.allowlist import Allowlist
from specfleet_operator.validation.pod_template import check_spec
from tests.support import rendering
from tests.support.operator import pod, resource
from tests.support.paths import ROOT
from tests.support.vllm_specs import ACCEPTED, ALLOWED_FLAGS, REFUSED, REFUSED_FLAGS, VLLM

GATEWAY = "gateway/Deployment"
PLUGIN = ROOT / "plugin"
ROLLING = {"replicas": 2, "updatedReplicas": 1, "readyReplicas": 1}


def children(live=None, *, unload=None, seen=None, **spec):
    """One pass over `live`. `unload` is whether the draft is to stay unloaded, if a plain Deployment is wanted."""
    chat = resource(**VLLM | spec)
    observed = Observation(children=live or {}, **seen or {})
    decision = decide(chat.spec, Observation(), PolicyState(), 0)
    if unload is not None:
        state = decision.state.replace(unload=UnloadState(active=unload))
        decision = replace(decision, state=state, replicas=3, plain_replicas=2, displaced_replicas=2)
    made = render(chat, decision, "vllm", "t" * 16, gateway_image="ours", observed=observed)
    return {child_key(child): child for child in made}


def with_status(live, status=None):
    """These children, as their Deployments report once they have rolled out, or else with this status."""
    done = {}
    for key, child in live.items():
        if child["kind"] == "Deployment":
            counts = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), child["spec"]["replicas"])
            done[key] = child | {"status": status or counts}
    return live | done


def template(made, key="Deployment"):
    return made[key]["spec"]["template"]


def container(made, key="Deployment"):
    return template(made, key)["spec"]["containers"][0]


def variables(made):
    return {each["name"]: each.get("value") for each in container(made)["env"]}


def mounted(made, key="Deployment"):
    """The files that a kubelet would put into a pod, by path."""
    [source] = [each["configMap"] for each in template(made, key)["spec"]["volumes"] if each["name"] == PLUGIN_VOLUME]
    assert source["name"] == made[PLUGIN_CONFIG_MAP]["metadata"]["name"]
    config_map = made[PLUGIN_CONFIG_MAP]
    data = config_map.get("data", {}) | {key: b64decode(text) for key, text in config_map["binaryData"].items()}
    return {item["path"]: data[item["key"]] for item in source["items"]}


@pytest.fixture
def release(monkeypatch):
    """Makes the operator one of another release, with a plugin of these files."""
    return lambda files: monkeypatch.setattr(RUNTIMES[RuntimeName.VLLM], "files", lambda: files)


def test_the_settings_digest_of_a_stored_spec_never_changes():
    assert [pod_settings(resource(**ACCEPTED[name]).spec) for name in ("defaults", "every-field")] == [
        "3a7787cf613ecb9a",
        "bd465e68297d13bf",
    ]


@pytest.mark.parametrize(
    ("change", "rolls"),
    [
        ({"speculation": {"mode": "Disabled"}}, False),
        ({"speculation": {"mode": "Fixed", "k": 2, "lookup": False, "unloadAfter": "1m"}}, False),
        ({"replicas": 3, "gateway": {}, "vllm": {"args": []}}, False),
        ({"slo": {"timePerOutputToken": "20ms"}}, False),
        ({"speculation": {"maxK": 8}}, True),
        ({"draft": {"model": "org/other"}}, True),
        ({"draft": None}, True),
        ({"vllm": {"args": ["--enforce-eager"]}}, True),
        ({"runtime": "Specfleet"}, True),
    ],
)
def test_only_what_vllm_reads_at_start_replaces_the_pods(change, rolls):
    assert (template(children(**change)) != template(children())) == rolls
    assert (pod_settings(resource(**VLLM | change).spec) != pod_settings(resource(**VLLM).spec)) == rolls


def test_without_a_draft_or_lookup_the_pod_is_plain_vllm():
    plain = children(draft=None, speculation={"lookup": False})
    ngram = children(draft=None)
    [dropped] = set(container(ngram)["args"]) ^ set(container(plain)["args"])
    assert dropped.startswith("--speculative-config=")
    assert template(plain)["metadata"] != template(ngram)["metadata"]
    assert template(plain) == template(children(draft=None, speculation={"lookup": False, "maxK": 8}))


def test_the_pod_mounts_the_whole_plugin_and_several_releases_fit_in_a_config_map():
    made = children()
    [(name, content)] = mounted(made).items()
    with ZipFile(BytesIO(content)) as archive:
        files = {path: archive.read(path) for path in archive.namelist()}
    assert files == {str(path.relative_to(PLUGIN)): path.read_bytes() for path in PLUGIN.rglob("*.py")}
    assert 4 * len(json.dumps(made[PLUGIN_CONFIG_MAP])) < 2**20
    [mount] = [each for each in container(made)["volumeMounts"] if each["name"] == PLUGIN_VOLUME]
    assert mount["mountPath"] == container(made)["workingDir"]
    assert variables(made)["PYTHONPATH"] == f"{mount['mountPath']}/{name}"


def test_pods_that_mount_loose_files_keep_them_beside_the_archive(release, monkeypatch):
    old = {"specfleet_vllm/__main__.py": "old"}
    release(old)
    before = with_status(children())
    monkeypatch.undo()
    upgraded = with_status(children(before))
    assert template(upgraded) == template(before) and mounted(upgraded) == old
    rolling = children(upgraded, batching={"maxSequences": 8})
    assert mounted(rolling) == mounted(children()) and mounted(rolling | {"Deployment": before["Deployment"]}) == old
    assert "data" not in children(with_status(rolling), batching={"maxSequences": 8})[PLUGIN_CONFIG_MAP]


def test_a_new_plugin_waits_for_a_rollout_and_the_old_one_stays_until_that_ends(release):
    old = {"p/same.py": "same", "p/main.py": "old"}
    new = old | {"p/main.py": "new"}
    release(old)
    before = with_status(children())
    release(new)
    upgraded = with_status(children(before, replicas=2))
    assert template(upgraded) == template(before) and mounted(upgraded) == old
    assert sorted(upgraded[PLUGIN_CONFIG_MAP]["data"].values()) == ["old", "same"]

    edit = {"replicas": 2, "batching": {"maxSequences": 8}}
    begun = children(upgraded, **edit)
    rolling = children(with_status(begun, ROLLING), **edit)
    for made in (begun, rolling):
        assert mounted(made) == new and mounted(made | {"Deployment": before["Deployment"]}) == old
    assert sorted(children(with_status(rolling), **edit)[PLUGIN_CONFIG_MAP]["data"].values()) == ["new", "same"]


def test_the_oldest_release_gives_way_when_no_further_one_fits(release):
    made = None
    for number in range(1, 5):
        release({"p/main.py": str(number) * 300_000})
        made = children(made and with_status(made, ROLLING), batching={"maxSequences": number})
        kept = sorted(text[0] for text in made[PLUGIN_CONFIG_MAP]["data"].values())
        assert "".join(kept) == ["1", "12", "123", "34"][number - 1]


def test_pods_whose_plugin_was_edited_or_deleted_get_the_operators(release):
    release({"p/main.py": "old"})
    before = with_status(children())
    edited = merge(before, {PLUGIN_CONFIG_MAP: {"data": dict.fromkeys(before[PLUGIN_CONFIG_MAP]["data"], "theirs")}})
    assert children(edited)[PLUGIN_CONFIG_MAP] == before[PLUGIN_CONFIG_MAP]
    release({"p/main.py": "new"})
    for live in (edited, {"Deployment": before["Deployment"]}):
        made = children(live)
        assert mounted(made) == {"p/main.py": "new"} and "theirs" not in made[PLUGIN_CONFIG_MAP]["data"].values()


@pytest.mark.parametrize(("assigns_ids", "ids"), [(False, [65532, 65532, 65532]), (True, [None, None, None])])
def test_the_pod_names_a_user_unless_admission_does(assigns_ids, ids):
    made = children(seen={"platform": Platform(assigns_ids=assigns_ids)}, modelCache={"claimName": "models"})
    context = template(made)["spec"]["securityContext"]
    assert context["runAsNonRoot"] and [context.get(key) for key in ("runAsUser", "runAsGroup", "fsGroup")] == ids


def test_loading_has_no_limit_and_a_single_pod_opens_only_its_http_port():
    made = children()
    probe = container(made)["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] > 10**9
    assert variables(made)["VLLM_HOST_IP"] == "127.0.0.1"
    assert int(variables(made)["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"]) == KEEP_ALIVE_S
    assert [port["containerPort"] for port in container(made)["ports"]] == [8000]


def test_no_argument_can_quote_a_token():
    quoting = "$(SPECFLEET_CONTROL_TOKEN)"
    made = children(target={"model": f"/{quoting}"}, vllm={"args": [f'--hf-overrides={{"a": "{quoting}"}}']})
    args = " ".join(expand(arg, {"SPECFLEET_CONTROL_TOKEN": "secret"}) for arg in container(made)["args"])
    assert args.count(quoting) == 3 and "secret" not in args


@pytest.mark.parametrize(
    ("spec", "threads"),
    [
        ({}, "2"),
        ({"resources": {"requests": {"cpu": 2}, "limits": {"cpu": "7500m"}}}, "8"),
        ({"resources": {"requests": {"cpu": 0}}}, "1"),
        ({"resources": {"requests": {"cpu": 8}}, "target": {"model": "m", "tensorParallel": 2}}, "4"),
        ({"device": "cuda"}, None),
    ],
)
def test_ranks_on_a_cpu_share_the_containers_cores(spec, threads):
    assert variables(children(**spec)).get("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        ({}, "0"),
        ({"target": {"model": "m", "tensorParallel": 2}}, None),
        ({"target": {"model": "m", "tensorParallel": 2, "nodes": 2}}, None),
        ({"device": "cuda"}, None),
    ],
)
def test_a_lone_rank_on_a_cpu_runs_in_the_engines_process(spec, value):
    assert variables(children(**spec)).get("VLLM_ENABLE_V1_MULTIPROCESSING") == value


def test_a_group_spreads_its_stages_and_its_workers_are_headless():
    made = children(device="cuda", **ACCEPTED["every-field"])
    assert container(made)["resources"]["limits"][GPU] == 4
    leader = {"metadata": {"name": "a", "namespace": "team", "uid": "a"}, "status": {"podIP": "127.0.0.9"}}
    spec = stateful_set(WorkerGroup(leader, template(made)))["spec"]
    [worker] = spec["template"]["spec"]["containers"]
    assert (spec["ordinals"]["start"], spec["replicas"]) == (1, 2)
    assert set(container(made)["args"]) - set(worker["args"]) == {"--node-rank=0", "--master-addr=$(VLLM_HOST_IP)"}
    assert worker["args"][-3:] == ["--headless", "--node-rank=$(SPECFLEET_NODE_RANK)", "--master-addr=127.0.0.9"]


def test_the_plain_deployment_differs_only_in_the_draft_and_one_label():
    made = children(unload=True, gateway={})
    plain = made[PLAIN_DEPLOYMENT]
    assert (plain["metadata"]["name"], plain["spec"]["replicas"]) == ("chat-plain", 2)
    assert made["Deployment"]["spec"]["replicas"] == 1 and template(made) == template(children())
    args = [arg for arg in container(made)["args"] if not arg.startswith("--speculative-config=")]
    label = {"specfleet.dev/draft": "unloaded"}
    overlay = {"metadata": {"labels": label}, "spec": {"containers": [{"name": "engine", "args": args}]}}
    assert args != container(made)["args"] and template(made, PLAIN_DEPLOYMENT) == merge(template(made), overlay)
    assert plain["spec"]["selector"]["matchLabels"].items() >= label.items()
    assert made["gateway/Role"]["rules"][-1]["resourceNames"] == ["chat", "chat-canary", "chat-plain", "chat-trial"]


def test_the_plain_deployment_rolls_after_the_probe_and_never_on_its_way_out():
    before = with_status(children(unload=True))
    edit = {"batching": {"maxSequences": 8}}
    begun = children(before, unload=True, **edit)
    rolling = children(with_status(begun, ROLLING), unload=True, **edit)
    leaving = children(with_status(begun), unload=False, **edit)
    assert template(begun) != template(before)
    for made in (begun, rolling, leaving):
        assert template(made, PLAIN_DEPLOYMENT) == template(before, PLAIN_DEPLOYMENT)
    following = children(with_status(begun), unload=True, **edit)
    assert "--max-num-seqs=8" in container(following, PLAIN_DEPLOYMENT)["args"]


def test_the_probe_does_not_roll_while_it_may_be_all_that_serves():
    def plain_loads(live):
        return with_status(live) | {PLAIN_DEPLOYMENT: with_status(live, ROLLING)[PLAIN_DEPLOYMENT]}

    before = children(unload=True)
    edit = {"batching": {"maxSequences": 8}}
    begun = children(plain_loads(before), unload=True, **edit)
    rolling = children(plain_loads(begun), unload=True, **edit)
    for made in (begun, rolling):
        assert template(made) == template(before) and "--max-num-seqs=8" in container(made, PLAIN_DEPLOYMENT)["args"]
    assert "--max-num-seqs=8" in container(children(with_status(rolling), unload=True, **edit))["args"]


@pytest.mark.parametrize(
    ("runtime", "old", "ports"),
    [("vLLM", "vLLM", ["http"]), ("vLLM", "Specfleet", ["http", "grpc"]), ("Specfleet", "vLLM", ["http", "grpc"])],
)
def test_grpc_goes_only_to_pods_that_name_its_port(runtime, old, ports):
    made = children(runtime=runtime, seen={"pods": (pod(runtime=RuntimeName(old)),)})
    assert [port["targetPort"] for port in made["Service"]["spec"]["ports"]] == ports


@pytest.mark.parametrize("old_gateways", ["gateways", "stopping_gateways"])
def test_vllm_waits_for_the_last_gateway_that_cannot_front_it(old_gateways):
    before = children(runtime="Specfleet", gateway={})
    begun = children(before, gateway={})
    waiting = children(begun, seen={old_gateways: (pod(),)}, gateway={})
    assert "--runtime=vllm" in container(begun, GATEWAY)["args"]
    assert template(begun) == template(waiting) == template(before)
    ready = {"gateways": (pod(runtime=RuntimeName.VLLM),)}
    assert template(children(waiting, seen=ready, gateway={})) == template(children(before)) == template(children())


def test_the_gateways_front_vllm_until_its_last_pod_has_gone():
    back = {"runtime": "Specfleet", "gateway": {}}
    before = children(gateway={})
    begun = children(before, **back)
    waiting = children(begun, seen={"pods": (pod(runtime=RuntimeName.VLLM),)}, **back)
    assert container(begun)["command"] == ["specfleet", "serve"]
    assert template(begun, GATEWAY) == template(waiting, GATEWAY) == template(before, GATEWAY)
    assert template(children(waiting, **back), GATEWAY) == template(children(**back), GATEWAY)


def test_each_device_has_its_image_and_a_gateway_keeps_ours():
    images = ImagePolicy("ours", allowed=("mirror/vllm:*",))
    for spec, image in [
        ({}, VLLM_CPU_IMAGE),
        ({"device": "cuda"}, VLLM_IMAGE),
        ({"image": "mirror/vllm:1"}, "mirror/vllm:1"),
    ]:
        chat = resource(**VLLM | spec)
        assert (images.choose(chat, Observation()), images.choose_for_gateway(chat, Observation())) == (image, "ours")
    with pytest.raises(Stall, match="allow-list"):
        images.choose(resource(image="vllm/vllm-openai-cpu:nightly", **VLLM), Observation())


def test_new_default_images_wait_until_the_engines_must_roll_anyway():
    images = ImagePolicy("ours:2", vllm_cpu="vllm:2")
    status = {"image": "vllm", "state": PolicyState(pod_settings=pod_settings(resource(**VLLM).spec)).to_manifest()}

    def chosen(live, **spec):
        chat = resource(status, **VLLM | {"gateway": {}} | spec)
        return images.choose(chat, Observation(children=live)), images.choose_for_gateway(
            chat, Observation(children=live)
        )

    assert chosen(children(gateway={}), replicas=3) == ("vllm", "ours")
    assert chosen(children(gateway={}), kvCache={"size": "1Gi"}) == ("vllm:2", "ours:2")
    assert chosen(children()) == ("vllm", "ours:2")


def test_the_chart_and_the_page_agree_with_the_declaration():
    values = (ROOT / "charts/specfleet/values.yaml").read_text()
    assert f"image: {VLLM_IMAGE}\n" in values and f"cpuImage: {VLLM_CPU_IMAGE}\n" in values
    page = (ROOT / "docs/reference/pods.md").read_text()
    names = [*SWITCHES, *(name for names in OPTIONS.values() for name in names)]
    assert [name for name in names if f"`--{name}`" not in page] == []


def test_the_operator_refuses_what_the_api_server_does():
    assert list(filter(is_allowed_flag, [*ALLOWED_FLAGS, *REFUSED_FLAGS])) == list(ALLOWED_FLAGS)
    for spec in ACCEPTED.values():
        check_spec(Spec.model_validate({"target": {"model": "m"}} | spec), Allowlist())
    for spec, remedy in [
        *REFUSED,
        (VLLM | {"vllm": {"args": ["--trust-remote-code"]}}, "'--trust-remote-code' is not"),
    ]:
        with pytest.raises(Stall) as refused:
            check_spec(Spec.model_validate({"target": {"model": "m"}} | spec), Allowlist())
        assert remedy in refused.value.cause.message


@pytest.mark.parametrize(
    "pod_template",
    [
        *(
            rendering.engine(env=[{"name": name, "value": "1"}])
            for name in ("VLLM_SERVER_DEV_MODE", "VLLM_PLUGINS", "VLLM_NO_USAGE_STATS", "VLLM_HOST_IP", "PYTHONPATH")
        ),
        rendering.engine(volumeMounts=[{"name": "scratch", "mountPath": "/opt/specfleet"}]),
        rendering.pod(volumes=[{"name": PLUGIN_VOLUME, "configMap": {"items": []}}]),
    ],
)
def test_a_pod_template_reaches_neither_the_plugin_nor_vllms_switches(pod_template):
    with pytest.raises(Stall, match="podTemplate"):
        check_spec(resource(podTemplate=pod_template, **VLLM).spec, Allowlist())

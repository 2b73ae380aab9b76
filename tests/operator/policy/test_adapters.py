"""`target.adapters`, from the spec to the pods and back into the status."""

import json
from dataclasses import replace

import pytest

from specfleet_api import metrics
from specfleet_api.adapters import ADAPTERS_ENV, AdapterChoice, from_json, required_names
from specfleet_api.kube.labels import ADAPTERS_ANNOTATION
from specfleet_api.resource import RuntimeName
from specfleet_operator.apply.engines import configure_engines
from specfleet_operator.observe.pods import read_pod
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.adapters import config_key
from specfleet_operator.runtimes.reading import Reading
from specfleet_operator.runtimes.registry import RUNTIMES
from specfleet_vllm.adapters import read_choices
from tests.support.operator import Fleet, pod, resource
from tests.support.rendering import rendered

SQL = {"name": "sql", "model": "org/sql", "revision": "v1"}
NEW_SQL = SQL | {"revision": "v2"}
LEGAL = {"name": "legal", "model": "/models/legal"}
KEY = config_key(resource().spec)
LOAD = "".join(f"{name} 0\n" for name in (metrics.RUNNING, metrics.WAITING, metrics.KV_USAGE))
each_runtime = pytest.mark.parametrize("runtime", list(RuntimeName))


def target(*adapters, **fields):
    return {"model": "org/big", "adapters": list(adapters)} | fields


def reporting(name="a", runtime=RuntimeName.SPECFLEET, key=KEY, loaded=(), loading=(), failed=(), **fields):
    """A pod whose `/metrics` has these adapters."""
    page = LOAD
    for state, adapters in {"loaded": loaded, "loading": loading, "failed": failed}.items():
        for adapter in adapters:
            labels = adapter | {"state": state, "error": "it sets use_dora" if state == "failed" else ""}
            text = ",".join(f'{label}="{value}"' for label, value in labels.items())
            page += f"{metrics.ADAPTER}{{{text}}} 1\n"
    return pod(name, reading=RUNTIMES[runtime].parse(page), ip=name, runtime=runtime, adapters_key=key, **fields)


def starting_list(children, key=KEY):
    return [vars(choice) for choice in from_json(children["ConfigMap"]["data"][key])]


class Recorder:
    """Stands in for the `ControlClient`. It notes, by pod, the adapters that either runtime is sent."""

    def __init__(self):
        self.sent = {}

    async def set_adapters(self, ip, token, adapters):
        self.sent[ip] = list(adapters)
        return "UNAVAILABLE" if ip == "starting" else None

    async def put(self, ip, token, path, body):
        if path == "/specfleet/adapters":
            return await self.set_adapters(ip, token, [AdapterChoice(*each) for each in read_choices(body)])
        return None

    async def set_policy(self, ip, token, policy):
        return None


@each_runtime
def test_the_list_is_in_no_pod_template_and_the_room_for_it_is(runtime):
    def templates(spec_target):
        children = rendered(target=spec_target, runtime=runtime, gateway={})
        return [children[key]["spec"]["template"] for key in ("Deployment", "gateway/Deployment")]

    assert templates(target()) == templates(target(SQL)) == templates(target(NEW_SQL, LEGAL))
    engines = [templates(each)[0] for each in ({"model": "org/big"}, target(), target(maxAdapterRank=20))]
    assert len({each["metadata"]["annotations"]["specfleet.dev/settings"] for each in engines}) == 3
    flags = {
        RuntimeName.SPECFLEET: {"--adapter-slots=4", "--max-adapter-rank=20"},
        RuntimeName.VLLM: {"--enable-lora", "--max-loras=4", "--max-lora-rank=32"},
    }
    assert flags[runtime] <= set(engines[2]["spec"]["containers"][0]["args"])
    assert "adapter" not in json.dumps(engines[0]["spec"]["containers"]).lower()


@each_runtime
def test_a_new_pod_and_a_gateway_can_read_the_list_without_the_operator(runtime):
    children = rendered(target=target(SQL, LEGAL), runtime=runtime)
    template = children["Deployment"]["spec"]["template"]
    [variable] = [each for each in template["spec"]["containers"][0]["env"] if each["name"] == ADAPTERS_ENV]
    key = variable["valueFrom"]["configMapKeyRef"]["key"]
    assert starting_list(children, key) == [SQL, LEGAL | {"revision": None}]
    made = {"metadata": {"name": "a", "uid": "a"}, "spec": template["spec"], "status": {}}
    assert read_pod(made, current=True).adapters_key == key
    assert children["Deployment"]["metadata"]["annotations"][ADAPTERS_ANNOTATION] == "sql legal"


def test_a_new_pod_must_load_the_adapters_that_a_ready_pod_serves():
    observed = Observation((reporting(loaded=[SQL], failed=[LEGAL]), reporting("b", loaded=[LEGAL], ready=False)))
    assert required_names(rendered(observed, target=target(SQL, LEGAL))["ConfigMap"]["data"][KEY]) == {"sql"}


def test_a_pod_that_cannot_be_scraped_is_taken_to_serve_what_it_did():
    fleet = Fleet(target=target(SQL, LEGAL))

    def required_after(*pods):
        fleet.run(1, *pods)
        return required_names(rendered(fleet.observed, fleet.state, **fleet.fields)["ConfigMap"]["data"][KEY])

    silent = pod(reading=Reading(problem="/metrics did not answer in 2 s"), adapters_key=KEY)
    assert required_after(reporting(loaded=[SQL], failed=[LEGAL])) == {"sql"}
    assert required_after(silent) == {"sql"}
    assert required_after(silent, reporting("b", loaded=[LEGAL])) == {"sql", "legal"}
    assert required_after(reporting("b", loaded=[LEGAL])) == {"legal"}
    assert required_after() == set()


def test_pods_of_an_earlier_target_keep_that_targets_adapters_until_they_have_gone():
    before = rendered(target=target(SQL))
    changed = target(LEGAL, model="org/bigger")
    observed = Observation((reporting(current=False),), children={"ConfigMap": before["ConfigMap"]})
    assert starting_list(rendered(observed, target=changed)) == [SQL]
    assert KEY not in rendered(Observation(children=observed.children), target=changed)["ConfigMap"]["data"]


@pytest.mark.parametrize(
    ("listed", "ready", "required"), [([SQL], True, {"sql"}), ([LEGAL], True, set()), ([SQL], False, set())]
)
def test_a_pod_of_an_earlier_target_needs_only_the_adapters_that_are_still_listed_and_served(listed, ready, required):
    fleet = Fleet(target=target(SQL))
    fleet.run(1, reporting(loaded=[SQL]))
    before = rendered(fleet.observed, fleet.state, **fleet.fields)["ConfigMap"]
    assert required_names(before["data"][KEY]) == {"sql"}

    fleet.fields["target"] = target(*listed, model="org/bigger")
    fleet.run(1, reporting(loaded=[SQL], current=False, ready=ready))
    observed = replace(fleet.observed, children={"ConfigMap": before})
    after = rendered(observed, fleet.state, **fleet.fields)
    assert starting_list(after) == [SQL]
    assert required_names(after["ConfigMap"]["data"][KEY]) == required


@each_runtime
async def test_the_list_goes_to_each_pod_of_the_target_that_has_not_been_told(runtime):
    pods = (
        reporting("right", runtime, loaded=[SQL, LEGAL]),
        reporting("at work", runtime, loaded=[NEW_SQL], loading=[SQL], failed=[LEGAL]),
        reporting("lacks one", runtime, loaded=[SQL]),
        reporting("has one more", runtime, loaded=[SQL, LEGAL, LEGAL | {"name": "old"}]),
        reporting("starting", runtime, ready=False),
        reporting("another target", runtime, key="adapters.other"),
        reporting("no room", runtime, key=""),
    )
    control = Recorder()
    decision = Fleet(target=target(SQL, LEGAL), runtime=runtime).decision
    assert await configure_engines(control, Observation(pods), decision) == ()
    wanted = [AdapterChoice(**SQL), AdapterChoice(**LEGAL)]
    assert control.sent == dict.fromkeys(["lacks one", "has one more", "starting"], wanted)


def test_each_change_is_one_decision_and_resets_no_measurement():
    fleet = Fleet(target=target(SQL))
    fleet.run(3, pod(rate=0.8))
    before = fleet.state
    fleet.edit(target=target(NEW_SQL, LEGAL))
    assert fleet.run(2, pod()) == ["SetAdapters"]
    fleet.edit(target=target())
    fleet.run(1, pod())
    reasons = [change.reason for change in fleet.changes if change.action == "SetAdapters"]
    assert reasons == ["added sql", "added legal; replaced sql", "removed sql, legal"]
    assert (fleet.state.depth.basis, fleet.state.scale.basis) == (before.depth.basis, before.scale.basis)
    fleet.edit(target={"model": "org/big"})
    assert fleet.run(1, pod()) == ["RollOut"] and fleet.changes[-1].reason == "target.adapterSlots 4 -> unset"
    assert fleet.condition("AdaptersLoaded") is None


def test_the_status_follows_the_loading_and_names_a_failure_while_the_rest_serves():
    fleet = Fleet(target=target(SQL, LEGAL), draft=None)

    def conditions(**adapters):
        fleet.run(1, reporting(**adapters))
        holding = {each.type: each.reason for each in fleet.status().conditions if each.status == "True"}
        return [holding.get(kind) for kind in ("Ready", "Reconciling", "Degraded", "AdaptersLoaded")]

    assert conditions(loaded=[SQL], loading=[LEGAL]) == ["Serving", "LoadingAdapters", None, None]
    assert conditions(loaded=[SQL, LEGAL]) == ["Serving", None, None, "Loaded"]
    assert conditions(loaded=[SQL], failed=[LEGAL]) == ["Serving", None, "AdapterFailed", None]
    assert fleet.condition("Degraded").message == "pod a cannot load adapter legal: it sets use_dora"


def test_while_a_new_version_fails_a_new_pod_starts_with_the_one_that_serves():
    fleet = Fleet(target=target(SQL))

    def starts_with(*pods):
        fleet.run(1, *pods)
        return starting_list(rendered(fleet.observed, fleet.state, **fleet.fields))

    fleet.edit(target=target(NEW_SQL))
    assert starts_with(reporting(loaded=[SQL], loading=[NEW_SQL])) == [NEW_SQL]
    assert starts_with(reporting(loaded=[SQL], failed=[NEW_SQL])) == [SQL]
    assert "keeps its earlier version" in fleet.condition("Degraded").message
    assert starts_with() == [SQL]
    assert starts_with(reporting(loaded=[NEW_SQL])) == [NEW_SQL]
    starts_with(reporting(loaded=[SQL], failed=[NEW_SQL]))
    fleet.edit(target=target(SQL | {"revision": "v3"}))
    assert starts_with() == [SQL | {"revision": "v3"}]

"""What is rendered for a replica of several pods, and in what order groups are placed."""

import pytest

from specfleet_api.resource import GPU
from specfleet_operator.kube.names import child_key
from specfleet_operator.observe.snapshot import Observation, WorkerGroup
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.render.children import render
from specfleet_operator.render.pdb import PATIENCE_S, pdb_spec
from specfleet_operator.render.worker_groups import next_to_place, stateful_set
from tests.support.operator import pod, resource


def children(observed=None, **target):
    chat = resource(target={"model": "org/big"} | target, device="cuda")
    observed = observed or Observation()
    return {
        child_key(each): each
        for each in render(chat, decide(chat.spec, observed, PolicyState(), 0), "image", "t" * 16, observed=observed)
    }


def group(name, placed=0, gated=False, replica_set="new"):
    template = children(tensorParallel=12 if replica_set == "old" else 6, nodes=3)["Deployment"]["spec"]["template"]
    owner = {"uid": replica_set, "controller": True}
    metadata = {"name": name, "namespace": "team", "uid": name, "ownerReferences": [owner]}
    specs = [{"nodeName": "node"}] * placed + [{}] * (3 - placed)
    leader = {"metadata": metadata, "spec": template["spec"] if gated else specs[0], "status": {"podIP": "127.0.0.9"}}
    return WorkerGroup(leader, template, workers=tuple({"spec": spec} for spec in specs[1:]))


@pytest.mark.parametrize(("ranks", "nodes", "each"), [(8, 1, 8), (8, 2, 4)])
def test_the_gpus_are_spread_over_the_pods(ranks, nodes, each):
    spec = children(tensorParallel=ranks, nodes=nodes)["Deployment"]["spec"]["template"]["spec"]
    (engine,) = spec["containers"]
    assert engine["resources"]["limits"][GPU] == each and "--tensor-parallel=8" in engine["args"]
    assert ("schedulingGates" in spec) == (nodes > 1)


def test_a_worker_is_its_leader_without_ports_probes_or_gate():
    made = group("a", placed=1)
    spec = stateful_set(made)["spec"]
    (leader,) = made.template["spec"]["containers"]
    (worker,) = spec["template"]["spec"]["containers"]
    assert spec["replicas"] == 2 and "schedulingGates" not in spec["template"]["spec"]
    assert worker["args"] == ["--leader=127.0.0.9", *leader["args"]]
    assert all(worker[key] == leader[key] for key in ("image", "env", "resources", "securityContext"))
    assert not worker.keys() & {"ports", "readinessProbe", "livenessProbe", "startupProbe"}


@pytest.mark.parametrize(
    ("groups", "released"),
    [
        ([("a", 0, True), ("b", 0, True)], ["a"]),
        ([("a", 0, True), ("b", 2)], []),
        ([("a", 3), ("b", 0, True), ("c", 0, True)], ["b"]),
        ([("a", 1, False, "old"), ("b", 0, True)], ["b"]),
        ([("a", 0, True), ("b", 0, True, "plain")], ["a"]),
    ],
)
def test_one_group_of_a_template_is_placed_at_a_time(groups, released):
    assert [each.leader["metadata"]["name"] for each in next_to_place([group(*row) for row in groups])] == released


@pytest.mark.parametrize(
    ("nodes", "observed", "role", "port"),
    [
        (2, Observation((pod("new", leads=True),)), "leader", "http"),
        (2, Observation((pod("old"), pod("new", leads=True))), None, "http"),
        (1, Observation((pod("new"),), has_workers=True), None, "http"),
        (1, Observation((pod("new"),)), None, 8000),
    ],
)
def test_the_service_keeps_every_serving_pod_while_nodes_changes(nodes, observed, role, port):
    spec = children(observed, tensorParallel=2, nodes=nodes)["Service"]["spec"]
    assert (spec["selector"].get("specfleet.dev/role"), spec["ports"][0]["targetPort"]) == (role, port)


def test_the_workers_of_a_stuck_group_do_not_use_up_the_budget():
    stuck = pod("b", ready=False, unschedulable="no GPU", unready_since=0, absent_workers=2)
    observed = Observation((pod("a"), stuck))
    assert [pdb_spec("chat", 2, observed, now)["maxUnavailable"] for now in (1, PATIENCE_S + 1)] == [1, 4]

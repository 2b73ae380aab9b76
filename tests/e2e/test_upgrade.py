"""The operator takes over, on the real API server, the resources and children that release 0.2.0 left."""

import json

import pytest

from specfleet_operator.kube.manifests import digest
from specfleet_operator.kube.names import MODEL_KEY, POLICY_KEY
from specfleet_operator.policy.state import SwapState
from specfleet_operator.render.layout import LAYOUT
from tests.support.deployment import Resource, chart_values, eventually, operator_down
from tests.support.release import IMAGE, STORED

pytestmark = [pytest.mark.slow, pytest.mark.full]

NAMES = [name for name in STORED if name != "handover"]
"""A handover ends at a stored time, so what becomes of it depends on today's date."""
VALUES = (
    "engine.image=specfleet-engine:next",
    "engine.allowedPullSecrets={registry}",
    "engine.allowedHostPaths={/var/models}",
)


def restore(cluster, namespace, name):
    """Writes what the release left, as its operator wrote it."""
    stored = STORED[name]
    resource = Resource(cluster, namespace, stored["resource"]["spec"], name)
    uid = resource.get("specdep", name)["metadata"]["uid"]
    text = json.dumps(stored["children"]).replace(stored["resource"]["metadata"]["uid"], uid)
    text = text.replace('"namespace": "team"', f'"namespace": "{namespace}"')
    children = json.loads(text.replace("--deployment=team/", f"--deployment={namespace}/"))
    for child in children:
        rendered = digest(child)
        child["metadata"].setdefault("annotations", {})["specfleet.dev/rendered"] = rendered
    items = json.dumps({"apiVersion": "v1", "kind": "List", "items": children})
    resource.kubectl("apply", "--server-side", "--field-manager=specfleet-operator", "-f", "-", input=items)
    # With this observedGeneration, a status that describes the spec can only be the upgraded operator's.
    status = json.dumps({"status": stored["resource"]["status"] | {"observedGeneration": -1}})
    resource.kubectl("patch", "specdep", name, "--subresource=status", "--type=merge", "-p", status)
    return resource


def without_objective(policy_json):
    """The policy gains this field, which the engines of that release ignore."""
    return {name: value for name, value in json.loads(policy_json).items() if name != "time_per_output_token_s"}


def test_an_upgrade_restarts_no_pod_and_keeps_k_replicas_and_decisions(cluster, namespace):
    def items(kind):
        return cluster.get("-n", namespace, kind)["items"]

    def settled():
        """Every pod exists, and one gateway runs. The others wait for a GPU, a node of their pool or a Secret."""
        deployments = {each["metadata"]["name"]: each for each in items("deployments")}
        made = all(each["status"].get("replicas") == each["spec"]["replicas"] for each in deployments.values())
        return made and deployments["plain-gateway"]["status"].get("readyReplicas")

    def workloads():
        specs = {each["metadata"]["name"]: each["spec"] for each in items("deployments")}
        pods = {each["metadata"]["uid"]: each["metadata"]["annotations"] for each in items("pods")}
        return (
            {name: (spec["replicas"], spec["template"]) for name, spec in specs.items()},
            {each["metadata"]["uid"] for each in items("replicasets")},
            {uid: annotations.get("specfleet.dev/pid") for uid, annotations in pods.items()},
            {
                (each["metadata"]["name"], key): without_objective(value) if key == POLICY_KEY else value
                for each in items("configmaps,secrets")
                for key, value in each["data"].items()
                # No pod of that release reads the model's name, and none of several ranks the draft's.
                if key != MODEL_KEY and not (each["metadata"]["name"] == "nodes-policy" and "DRAFT" in key)
            },
        )

    with chart_values(cluster, *VALUES):
        with operator_down(cluster):
            resources = [restore(cluster, namespace, name) for name in NAMES]
            eventually(settled)
            before = workloads()

        for resource in resources:
            resource.until(lambda status: True)
            resource.patch(rollout={"maxSurge": 2})  # one more pass, which has to apply the Deployment
        for resource in resources:
            status = resource.until(lambda status: True)
            stored = STORED[resource.name]["resource"]["status"]
            assert resource.get("deployment", resource.name)["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 2
            assert status["speculation"]["k"] == stored["speculation"]["k"]
            assert status["decisions"] == stored["decisions"]
            assert status.get("alerts") == stored.get("alerts")
            swap = SwapState(**status["state"]["swap"])
            if resource.name == "nodes":  # several ranks can now swap their draft, so it is recorded
                assert swap.serving.model == "org/small"
                swap = swap.replace(serving=None, starts=())
            assert swap == SwapState(**stored["state"]["swap"])
            assert (
                status["state"]["scale"].get("capacities", {}).keys() == stored["state"]["scale"]["capacities"].keys()
            )
            assert status["image"] == IMAGE
        assert workloads() == before

        plain = resources[NAMES.index("plain")]
        plain.kubectl("set", "env", "deployment/plain", "EXTRA=1")
        assert "Deployment plain was edited" in plain.decided("Restore")
        template = plain.get("deployment/plain")["spec"]["template"]
        assert "EXTRA" not in json.dumps(template)
        assert template["metadata"]["annotations"]["specfleet.dev/layout"] == LAYOUT
        assert "runAsUser" not in template["spec"]["securityContext"]

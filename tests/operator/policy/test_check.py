"""A new revision of the target passes its check before it replaces the serving one."""

import re
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from specfleet_cli.top.view import lines
from specfleet_operator.causes import Cause
from specfleet_operator.kube.names import APPLIED_SPEC_ANNOTATION, CANARY_DEPLOYMENT, PLAIN_DEPLOYMENT
from specfleet_operator.policy.canary import DISPLACE_EVERY_S
from specfleet_operator.policy.revision import revision_id
from specfleet_operator.policy.rollout import NODE_WAIT_S
from specfleet_operator.runtimes.reading import Reading
from tests.support.gitops_health import argo, kstatus
from tests.support.operator import resource
from tests.support.revisions import SCORES, Revisions, serving

PROMOTED = ["TryTarget", "PromoteTarget"]
ROLLED_BACK = ["TryTarget", "RollBack"]
GPU = {"nvidia.com/gpu": "1"}
BOTH_RUNTIMES = pytest.mark.parametrize("runtime", ["Specfleet", "vLLM"])


def template(chat):
    return chat.children["Deployment"]["spec"]["template"]


def loading(pod):
    return replace(pod, ready=False, reading=Reading())


def without_a_gpu(chat, needs=1):
    """Gives the new revision's pod a node only while so many old replicas are missing."""
    since = chat.now
    wanted = chat.replicas()

    def edit(pod):
        if chat.replicas() <= wanted - needs:
            return pod
        return replace(loading(pod), unschedulable="Insufficient nvidia.com/gpu", unready_since=since, requests=GPU)

    chat.edit_replica = lambda pod: replace(pod, requests=GPU)
    chat.edit_canary = edit


@BOTH_RUNTIMES
@pytest.mark.parametrize("model", ["org/next", "org/tiny", "org/unscored"])
def test_a_sound_revision_replaces_the_old_one_only_once_it_has_passed(runtime, model):
    chat = Revisions(runtime=runtime, replicas=3, rollout={"maxUnavailable": 2})
    before = template(chat)
    chat.edit_canary = loading
    assert chat.change(model) == ["TryTarget"]
    assert (template(chat), chat.replicas(), chat.replicas(CANARY_DEPLOYMENT)) == (before, 3, 1)
    assert chat.condition("Reconciling").startswith("CheckingTarget") and not chat.condition("Ready")
    assert "!specfleet.dev/canary" in chat.status["selector"]
    chat.edit_canary = lambda pod: pod
    assert chat.run(4) == ["PromoteTarget"]
    assert (chat.model(), chat.replicas(CANARY_DEPLOYMENT)) == (model, None)
    assert chat.condition("Ready")


@BOTH_RUNTIMES
def test_after_a_failure_the_old_revision_keeps_its_pods_its_draft_and_its_adapters_and_scales(runtime):
    old = {"model": "org/big", "adapters": [{"name": "sql", "model": "org/sql"}]}
    chat = Revisions(runtime=runtime, target=old, speculation={"maxK": 6})
    before = template(chat), chat.variables("Deployment")
    new = {"model": "org/ruined", "adapters": [{"name": "law", "model": "org/law"}]}
    chat.change(passes=1, target=new, draft={"model": "org/other"}, resources={"limits": {"cpu": 9}}, speculation={})
    reads = str([chat.variables(CANARY_DEPLOYMENT), chat.container(CANARY_DEPLOYMENT)["args"]])
    assert "org/other" in reads and "org/law" in reads and "org/sql" not in reads
    assert chat.change(passes=8, replicas=4) == ["RollBack"]
    assert (template(chat), chat.variables("Deployment")) == before
    assert (chat.replicas(), chat.replicas(CANARY_DEPLOYMENT)) == (4, None)
    stall = chat.condition("Stalled")
    assert re.match(r"CanaryFailed: .* scores 2\.40 bits per byte, .* scores 0\.76, and the limit is 1\.76", stall)
    found = resource(chat.status, **chat.fields).to_manifest()
    assert (kstatus(found), argo(found)) == ("Failed", ("Degraded", stall))
    top = "\n".join(map(str, lines([resource(chat.status, **chat.fields)], datetime.now(UTC), False, 0)))
    assert re.search(r"chat +Stalled", top) and re.search(r"CanaryFailed +revision .* scores 2\.40", top)


@pytest.mark.parametrize(("model", "actions"), [("org/big", []), ("org/next", PROMOTED)])
def test_a_revert_or_a_new_revision_clears_the_failure(model, actions):
    chat = Revisions()
    assert chat.change("org/ruined") == ROLLED_BACK
    assert chat.change(model) == actions
    assert chat.condition("Ready") and not chat.condition("Stalled") and chat.model() == model


def test_accept_lets_one_revision_through_and_no_later_one():
    chat = Revisions(SCORES | {"org/worse": 9})
    chat.change("org/ruined")
    accept = re.search(r"rollout.accept: (\S+)", chat.condition("Stalled"))[1]
    assert chat.change(rollout={"accept": accept}) == ["PromoteTarget"]
    assert chat.model() == "org/ruined" and chat.condition("Ready")
    assert chat.change("org/worse") == ROLLED_BACK


def test_a_revision_that_was_reverted_is_checked_again():
    chat = Revisions()
    chat.change("org/ruined", rollout={"accept": revision_id(resource(target={"model": "org/ruined"}).spec)})
    assert chat.change("org/big", rollout={}) == ["PromoteTarget"]
    assert (chat.change("org/ruined"), chat.model()) == (ROLLED_BACK, "org/big")


def test_deleted_children_let_no_failed_revision_serve():
    chat = Revisions()
    chat.change("org/ruined")
    del chat.children["Deployment"]
    assert (chat.run(3), chat.model()) == ([], "org/big")
    chat.children = {}
    chat.run(3)
    assert chat.condition("Stalled").startswith("CheckFailed") and not chat.status.get("readyReplicas")
    chat.change("org/big")
    assert chat.condition("Ready")


def test_the_limit_holds_in_a_rollout_from_pods_without_scores():
    chat = Revisions(SCORES | {"org/big": None}, replicas=2)
    chat.edit_replica = lambda pod: replace(pod, current=pod.current and pod.name.endswith("0"))
    chat.change("org/next")
    assert chat.model() == "org/next" and not chat.policy().admits(2.4)


def test_the_id_of_a_revision_never_changes():
    assert revision_id(resource().spec) == "rev-3ce5a5586c"


@pytest.mark.parametrize(
    ("change", "is_revision"),
    [
        ({"target": {"model": "org/big", "revision": "v2"}}, True),
        ({"target": {"model": "org/big", "quantization": "int8"}}, True),
        ({"target": {"model": "org/big", "dtype": "float32"}}, True),
        ({"runtime": "vLLM"}, True),
        ({"target": {"model": "org/big", "maxModelLen": 512, "servedName": "large"}}, False),
        ({"draft": {"model": "org/other"}, "resources": {"limits": {"cpu": 9}}}, False),
    ],
)
def test_which_changes_make_a_revision(change, is_revision):
    assert Revisions().change(**change) == (PROMOTED if is_revision else [])


def test_the_first_deployment_has_no_limit_and_one_that_never_served_is_simply_replaced():
    assert Revisions(target={"model": "org/ruined"}).condition("Ready")
    chat = Revisions(replicas=0)
    assert (chat.change("org/ruined"), chat.model()) == ([], "org/ruined")


def test_the_score_holds_at_zero_replicas():
    chat = Revisions()
    chat.change(replicas=0)
    assert (chat.change("org/ruined"), chat.model()) == (ROLLED_BACK, "org/big")
    assert (chat.change("org/next"), chat.model(), chat.replicas()) == (PROMOTED, "org/next", 0)


@pytest.mark.parametrize(("model", "actions"), [("org/ruined", ROLLED_BACK), ("org/tiny", PROMOTED)])
def test_beside_pods_of_a_release_without_scores_or_records_the_limit_is_fixed(model, actions):
    chat = Revisions(SCORES | {"org/big": None})
    before = template(chat)
    del chat.children["Deployment"]["metadata"]["annotations"][APPLIED_SPEC_ANNOTATION]
    assert chat.change(model) == actions
    assert (template(chat) == before) == (actions == ROLLED_BACK)


def test_a_resource_that_an_older_release_has_scaled_to_zero_is_checked():
    chat = Revisions()
    chat.old = serving()
    chat.change(replicas=0)
    del chat.status["state"]["revision"]
    assert (chat.change("org/ruined"), chat.model()) == (ROLLED_BACK, "org/big")


def test_a_target_that_someone_has_written_into_the_status_is_not_believed():
    chat = Revisions()
    del chat.children["Deployment"]["metadata"]["annotations"][APPLIED_SPEC_ANNOTATION]
    chat.status["state"]["target"]["model"] = "org/planted"
    chat.run(1)
    assert chat.model() == "org/big"


def test_no_revision_fails_for_want_of_a_scrape_of_the_old_pods():
    chat = Revisions({"org/big": None, "org/next": 10})
    chat.edit_replica = lambda pod: replace(pod, reading=Reading(problem="timed out"))
    assert chat.change("org/next") == ["TryTarget"]
    chat.scores["org/big"] = 9
    chat.edit_replica = lambda pod: pod
    assert chat.run(3) == ["PromoteTarget"]


def test_a_return_to_the_revision_before_is_not_held_up_and_old_pods_may_restart_in_a_rollout():
    chat = Revisions(SCORES | {"org/big": 2.4})
    chat.edit_replica = lambda pod: replace(pod, current=pod.current and pod.name.endswith("0"))
    chat.change("org/next", replicas=2)
    assert chat.model() == "org/next" and chat.policy().admits(2.4)
    chat.edit_replica = lambda pod: pod
    chat.run(1)
    assert not chat.policy().admits(2.4)
    assert chat.change("org/big", rollout={"canary": {}}) == ["PromoteTarget"]
    assert chat.condition("Ready")


def test_a_replica_whose_weights_were_damaged_in_place_is_named():
    chat = Revisions(dict(SCORES))
    chat.scores["org/big"] = 5
    chat.run(1)
    assert re.match(r"CheckFailed: pod \S+ scores 5.00", chat.condition("Stalled"))
    chat.change(rollout={"accept": revision_id(resource().spec)})
    assert chat.condition("Ready")


def test_a_pod_that_cannot_start_stalls_with_its_own_reason_and_goes_on_trying():
    chat = Revisions()
    chat.edit_canary = lambda pod: replace(loading(pod), failure=Cause("EngineCannotStart", "it is gated"))
    assert chat.change("org/next") == ["TryTarget"]
    assert (chat.condition("Stalled"), chat.replicas(CANARY_DEPLOYMENT)) == ("EngineCannotStart: it is gated", 1)


@pytest.mark.parametrize("rollout", [{"maxUnavailable": 1}, {"maxUnavailable": 1, "maxSurge": 0}])
def test_where_the_spec_allows_it_one_old_replica_gives_way_and_comes_back_after_a_failure(rollout):
    chat = Revisions(replicas=3, rollout=rollout)
    without_a_gpu(chat)
    chat.change("org/ruined", passes=1 + rollout.get("maxSurge", 1))
    assert chat.replicas() == 2
    assert (chat.run(3), chat.replicas(), chat.model()) == (["RollBack"], 3, "org/big")


@pytest.mark.parametrize(
    ("most", "left", "actions"), [(1, 3, []), (2, 2, ["PromoteTarget"]), (4, 2, ["PromoteTarget"])]
)
def test_as_many_give_way_as_a_larger_pod_needs_and_the_spec_allows(most, left, actions):
    chat = Revisions(replicas=4, rollout={"maxUnavailable": most})
    without_a_gpu(chat, needs=2)
    assert (chat.change("org/next"), chat.replicas()) == (["TryTarget"], 3)
    assert (chat.run(2, interval_s=DISPLACE_EVERY_S), chat.replicas()) == (actions, left)


def test_an_old_replica_gives_way_to_a_pod_that_waits_for_its_volume():
    chat = Revisions(rollout={"maxUnavailable": 1})
    since = chat.now
    chat.edit_canary = lambda pod: replace(loading(pod), waiting="ContainerCreating", unready_since=since)
    assert (chat.change("org/next"), chat.replicas()) == (["TryTarget"], 1)
    assert (chat.run(1, interval_s=NODE_WAIT_S), chat.replicas()) == ([], 0)


@pytest.mark.parametrize(("replicas", "actions"), [(1, []), (2, ["MakeRoom", "PromoteTarget"])])
def test_by_default_only_one_of_several_gives_way_and_only_once_no_node_has_come(replicas, actions):
    chat = Revisions(replicas=replicas)
    without_a_gpu(chat)
    assert (chat.change("org/next"), chat.replicas()) == (["TryTarget"], replicas)
    assert chat.condition("Reconciling").startswith("WaitingForNode")
    chat.now += NODE_WAIT_S
    assert chat.run(2) == actions
    assert chat.decision.state.making_room == bool(actions), "its rollout must not wait again"


def test_a_paused_operator_tries_nothing_and_an_advisory_one_still_checks():
    chat = Revisions()
    assert chat.change("org/ruined", control="Paused") == []
    assert not chat.condition("Ready") and chat.replicas(CANARY_DEPLOYMENT) is None
    assert chat.change(control="Advisory") == ROLLED_BACK


def test_the_replicas_without_the_draft_keep_their_template_through_a_failure():
    chat = Revisions(runtime="vLLM", replicas=3, speculation={"unloadAfter": "10s"})
    chat.old = serving(acceptance=0)
    chat.run(10)
    plain = chat.children[PLAIN_DEPLOYMENT]["spec"]
    assert chat.change("org/ruined") == ROLLED_BACK
    assert plain["replicas"] > 0 and chat.children[PLAIN_DEPLOYMENT]["spec"] == plain


def test_a_taken_name_stalls_the_revision():
    chat = Revisions()
    chat.observed = {"canary_name_taken": True}
    chat.change("org/next")
    assert chat.condition("Stalled").startswith("NameTaken") and CANARY_DEPLOYMENT not in chat.children


def test_the_service_leaves_out_the_workers_of_a_new_revision_on_several_nodes():
    chat = Revisions()
    chat.change(passes=1, target={"model": "org/next", "tensorParallel": 2, "nodes": 2})
    assert [port["targetPort"] for port in chat.children["Service"]["spec"]["ports"]] == ["http", "grpc"]

"""What a resource that learns adds to its engines, and its trainer Job."""

import pytest

from specfleet_operator.causes import Stall
from specfleet_operator.kube.names import TRIAL_DEPLOYMENT, child_key
from specfleet_operator.observe.snapshot import Observation, Pod, TrainerJob
from specfleet_operator.policy.store_sync import LONGEST_PERIOD_S
from specfleet_operator.render.children import render, render_trainer
from specfleet_operator.runtimes.reading import Reading
from specfleet_operator.validation.allowlist import Allowlist
from specfleet_operator.validation.pod_template import check_spec
from tests.support.learning_fleet import BASE, LEARNING, LearningFleet
from tests.support.operator import IDLE, resource
from tests.support.rendering import USUAL, engine, pod, rendered, template

S3 = {"store": {"url": "s3://bucket/drafts/"}}


def learns(**settings):
    return {"draft": {"model": "org/small", "learning": LEARNING | settings}}


def container(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


def children(fleet, live=None):
    made = render(
        resource(**fleet.fields), fleet.decision, "image", "t" * 16, observed=Observation(children=live or {})
    )
    return {child_key(child): child for child in made}


def job(fleet):
    return render_trainer(resource(**fleet.fields), fleet.decision, "image", Observation())


@pytest.mark.parametrize("runtime", ["Specfleet", "vLLM"])
def test_only_what_capture_needs_replaces_the_pods(runtime):
    usual = template(runtime=runtime, **learns())
    assert "capture" not in str(template(runtime=runtime)["spec"]["containers"])
    assert "--capture-retention=604800s" in usual["spec"]["containers"][0]["args"]
    for live in ({"roundTokens": 9000}, {"pinnedVersion": 0}, {"discard": 3}, {"device": "cuda"}):
        assert template(runtime=runtime, **learns(**live)) == usual
    for fixed in ({"sampleRatio": 0.5}, {"retention": "1h"}, {"maxSize": "2Gi"}, S3):
        assert template(runtime=runtime, **learns(**fixed))["metadata"] != usual["metadata"]


@pytest.mark.parametrize("seen", [{"store_problem": "the claim drafts does not exist"}, {"store_unbound": True}])
def test_engines_start_without_a_claim_that_cannot_be_mounted(seen):
    without = rendered(Observation(**seen), **learns())["Deployment"]
    assert "drafts" not in str(without["spec"]) and "capture" not in str(container(without))


def test_a_bucket_is_reached_only_with_the_named_secret():
    main = template(storageSecret="s3", **learns(**S3))["spec"]["containers"][0]
    variables = {each["name"]: each for each in main["env"]}
    assert variables["AWS_EC2_METADATA_DISABLED"]["value"] == "true"
    assert variables["AWS_SECRET_ACCESS_KEY"]["valueFrom"]["secretKeyRef"]["name"] == "s3"
    assert main["args"][0].startswith("--capture=s3://bucket/drafts/team/chat/")


def test_the_trainer_is_as_restricted_as_an_engine_and_holds_no_control_token():
    fleet = LearningFleet({0: 0.6}, device="cuda", podTemplate=USUAL, apiKeySecret="key", hubTokenSecret="hub")
    assert "nvidia.com/gpu" not in str(container(job(fleet))) and container(job(fleet))["command"][1] == "sync-store"
    fleet.until("TrainDraft")
    trainer = job(fleet)
    engines = children(fleet)["Deployment"]
    for field in ("securityContext", "automountServiceAccountToken", "nodeSelector", "tolerations"):
        assert trainer["spec"]["template"]["spec"][field] == engines["spec"]["template"]["spec"][field]
    assert container(trainer)["securityContext"] == container(engines)["securityContext"]
    assert container(trainer)["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert [each["name"] for each in container(trainer)["env"] if "valueFrom" in each] == ["HF_TOKEN"]
    assert not {"readinessProbe", "lifecycle", "ports"} & container(trainer).keys()
    assert trainer["spec"]["template"]["spec"]["readinessGates"] == [{"conditionType": "specfleet.dev/serves"}]
    assert trainer["spec"]["template"]["metadata"]["labels"]["app.kubernetes.io/component"] == "trainer"


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        (learns(store={"claimName": "database"}), "draft.learning.store.claimName"),
        (learns(store={"claimName": "models-drafts"}), "is named as a store of models"),
        ({"podTemplate": engine(volumeMounts=[{"name": "specfleet-store", "mountPath": "/data"}])}, "other resources"),
        (learns(podTemplate=pod(hostNetwork=True)), "draft.learning.podTemplate.spec.hostNetwork"),
        ({"podTemplate": pod(volumes=[{"name": "a", "persistentVolumeClaim": {"claimName": "drafts"}}])}, "drafts"),
        ({"podTemplate": pod(volumes=[{"name": "specfleet-store", "emptyDir": {}}])}, "is the operator's"),
    ],
)
def test_learning_grants_nothing(fields, complaint):
    with pytest.raises(Stall) as refusal:
        check_spec(resource(**fields).spec, Allowlist())
    assert complaint in refusal.value.cause.message


def test_under_vllm_a_trial_is_an_extra_replica_and_a_promotion_is_a_rollout():
    def learned(workload):
        return [arg.rpartition("/")[2] for arg in container(workload)["args"] if arg.startswith("--learned-draft")]

    fleet = LearningFleet({0: 0.6, 1: 0.8}, runtime="vLLM")
    fleet.until("TrainDraft")
    assert "--draft-quantization=none" in container(job(fleet))["args"]
    before = children(fleet)
    fleet.until("TryDraft")
    during = children(fleet, before)
    assert during["Deployment"]["spec"] == before["Deployment"]["spec"]
    assert (learned(during[TRIAL_DEPLOYMENT]), during[TRIAL_DEPLOYMENT]["spec"]["replicas"]) == (["v1"], 1)
    fleet.until("PromoteDraft")
    after = children(fleet, during)
    assert learned(after["Deployment"]) == ["v1"] and after[TRIAL_DEPLOYMENT]["spec"]["replicas"] == 0


def test_under_vllm_the_old_pods_stay_for_the_trial_of_a_named_draft():
    fleet = LearningFleet({0: 0.6, "org/other": 0.8}, learning=None, runtime="vLLM")
    fleet.play(30)
    before = children(fleet)
    fleet.edit(draft={"model": "org/other"})
    fleet.play(10)
    during = children(fleet, before)
    assert during["Deployment"]["spec"] == before["Deployment"]["spec"]
    assert "org/other" in str(container(during[TRIAL_DEPLOYMENT]))
    fleet.until("JudgeDraft")
    assert "org/other" in str(container(children(fleet, during)["Deployment"]))


def test_a_new_draft_replaces_no_pod_of_several_ranks():
    ranks = {"target": {"model": "org/big", "tensorParallel": 2}}
    assert template(**ranks) == template(draft={"model": "org/other"}, **ranks)


def test_a_vllm_pod_that_started_without_its_version_is_named_and_replaced_after_a_sync():
    fleet = LearningFleet({0: 0.6, 1: 0.8}, runtime="vLLM")
    fleet.until("PromoteDraft")
    fleet.learn(roundTokens=10**8)
    fleet.play(120)
    before = children(fleet)["Deployment"]["spec"]["template"]
    straggler = Pod("a", starts_learned=True, reading=Reading(IDLE, draft=BASE))
    fleet.run(1, straggler, interval=LONGEST_PERIOD_S)
    assert "could not read version 1" in fleet.condition("Degraded").message
    fleet.run(1, straggler, trainer=TrainerJob(fleet.state.learning.task.id, fleet.store))
    after = children(fleet)["Deployment"]["spec"]["template"]
    assert after["spec"] == before["spec"] and after["metadata"] != before["metadata"]

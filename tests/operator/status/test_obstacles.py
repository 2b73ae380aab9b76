"""What keeps pods from starting: passing failures, lasting ones, and how each shows as time goes on."""

from datetime import UTC, datetime

import pytest

from specfleet_api.settings import DraftChoice, StartupError
from specfleet_api.status import Status
from specfleet_engine.models.hf_config import read_config
from specfleet_operator.causes import Cause, Setback
from specfleet_operator.observe.pods import owned_pods
from specfleet_operator.observe.snapshot import Observation, WorkerGroup
from specfleet_operator.observe.worker_groups import with_workers
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.runtimes.reading import DraftAttempt, Reading
from specfleet_operator.status.build import Outcome, build_status
from specfleet_operator.status.conditions import failed_status
from specfleet_vllm import failures as vllm_failures
from tests.support.gitops_health import kstatus
from tests.support.operator import IDLE, pod, resource

START = 1_800_000_000
EXTRA = {"autoscaling": {}, "replicas": 2}


def at(minute):
    return f"{datetime.fromtimestamp(START + 60 * minute, UTC):%Y-%m-%dT%H:%M:%SZ}"


def owned(name, owner, **metadata):
    return {"metadata": {"name": name, "uid": name, "ownerReferences": [{"uid": owner, "controller": True}]} | metadata}


def made(name="new", minute=0, status=None, **container):
    """A pod as the API server gives it, which has not been ready since it was made."""
    fields = {
        "startTime": at(minute),
        "containerStatuses": [{"name": "engine"} | container],
        "conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": at(minute)}],
    }
    body = {"spec": {"containers": [{"name": "engine"}]}, "status": fields | (status or {})}
    return owned(name, "set", creationTimestamp=at(minute)) | body


def read(*manifests):
    return owned_pods(owned("ours", ""), [owned("set", "ours")], manifests, None)


def exited(code, message, minute=0):
    return {
        "terminated": {"exitCode": code, "message": message, "startedAt": at(minute), "finishedAt": at(minute + 0.5)}
    }


def running(minute):
    return {"running": {"startedAt": at(minute)}}


def evicted(name, minute, until):
    conditions = [{"type": "DisruptionTarget", "status": "True", "lastTransitionTime": at(until)}]
    why = {"reason": "Evicted", "message": "The node was low on resource: ephemeral-storage. "}
    return made(name, minute, status={"phase": "Failed", "conditions": conditions} | why)


class Passes:
    """One resource, whose status each pass hands to the next."""

    def __init__(self, **spec):
        self.spec = spec
        self.status = {"state": {"scale": {"replicas": spec.get("replicas", 1)}}}

    def run(self, minute, *pods, **seen):
        """Returns the conditions of health that are true, each with its reason."""
        deployment = resource(self.status, **self.spec)
        observed = Observation(pods, **seen)
        now = START + 60 * minute
        decision = decide(deployment.spec, observed, PolicyState.load(deployment.status), now)
        self.status = build_status(deployment, observed, decision, Outcome("engine:1"), now=now).to_manifest()
        return holding(self.status)

    @property
    def message(self):
        return next(each["message"] for each in self.status["conditions"] if each["type"] == "Degraded")


def holding(status):
    kinds = ("Ready", "Reconciling", "Stalled", "Degraded")
    return {c["type"]: c["reason"] for c in status["conditions"] if c["type"] in kinds and c["status"] == "True"}


def waits(reason):
    return {"Reconciling": reason, "Degraded": reason}


def stalled(reason):
    return {"Stalled": reason, "Degraded": reason}


def test_a_model_that_the_bundled_engine_lacks_is_pointed_to_vllm(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(StartupError) as refused:
        read_config(tmp_path)
    passes = Passes()
    assert passes.run(1, *read(made(state=exited(78, f"error: {refused.value}")))) == stalled("EngineCannotStart")
    assert passes.message.endswith("are supported. `runtime: vLLM` may serve it")


LATE_WARNING = "resource_tracker.py:254: UserWarning: There appear to be 1 leaked semaphore objects\n  warnings.warn(\n"


def test_a_crash_is_explained_by_its_error_line_whatever_follows():
    passes = Passes(runtime="vLLM")
    ended = exited(1, f"error: while serving, too little memory\n{LATE_WARNING}")
    assert passes.run(1, *read(made(state=ended, restartCount=2))) == stalled("EngineCrashing")
    assert passes.message == "the engine exited with 1: while serving, too little memory"


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (vllm_failures.StartupError("vLLM refuses its flags: --seed"), "vLLM refuses its flags: --seed"),
        (ValueError("Unrecognized model.\nerror: see above"), "vLLM failed: Unrecognized model. error: see above"),
        (MemoryError("cannot allocate 9 GiB"), "too little memory: cannot allocate 9 GiB"),
    ],
)
def test_a_start_that_vllm_gives_up_stalls_with_the_launchers_cause(error, words):
    failure = vllm_failures.explain(error)
    passes = Passes(runtime="vLLM")
    ended = exited(failure.exit_status, f"ERROR Traceback\n  ...\n{failure.line()}\n{LATE_WARNING}")
    assert passes.run(1, *read(made(state=ended))) == stalled("EngineCannotStart")
    assert passes.message == words


HUB_DOWN = "error: the hub answered 503"
PASSING = pytest.mark.parametrize(
    ("container", "reason", "words"),
    [
        ({"state": exited(75, HUB_DOWN)}, "DownloadFailed", "503"),
        ({"state": exited(78, "error: cannot download model 'org/big': 503")}, "DownloadFailed", "503"),
        ({"state": {"waiting": {"reason": "ErrImagePull", "message": "timeout"}}}, "ImagePullFailed", "timeout"),
        ({"state": {"waiting": {"reason": "ImagePullBackOff"}}}, "ImagePullFailed", "BackOff"),
    ],
    ids=["the hub", "the hub under an engine of 0.2.0", "a pull", "a pull that backs off"],
)


@PASSING
def test_a_passing_failure_of_an_extra_replica_is_shown_and_leaves_the_resource_ready(container, reason, words):
    passes = Passes(**EXTRA)
    for minute in (1, 2):
        assert passes.run(minute, pod(), *read(made(**container))) == waits(reason) | {"Ready": "Serving"}
        assert kstatus(resource(passes.status).to_manifest()) == "InProgress"
    assert passes.run(120, pod(), *read(made(**container))) == {"Ready": "Serving", "Degraded": reason}
    assert kstatus(resource(passes.status).to_manifest()) == "Current"
    assert words in passes.message
    assert passes.run(121, pod(), pod("new")) == {"Ready": "Serving"}


@PASSING
def test_a_replica_that_kubectl_scale_or_an_hpa_adds_is_extra_too(container, reason, words):
    passes = Passes(replicas=2)
    serving = (pod("a"), pod("b"))
    assert passes.run(0, *serving) == {"Ready": "Serving"}
    passes.spec["replicas"] = 3
    assert passes.run(0, *serving) == {"Ready": "Serving", "Reconciling": "Starting"}
    failing = read(made(**container))
    assert passes.run(1, *serving, *failing) == waits(reason) | {"Ready": "Serving"}
    assert passes.run(120, *serving, *failing) == {"Ready": "Serving", "Degraded": reason}
    assert words in passes.message
    assert passes.run(121, serving[0], *failing) == stalled(reason)


def test_ready_waits_for_every_replica_of_a_new_resource_and_of_one_that_was_at_zero():
    from_zero = Passes(replicas=0)
    assert from_zero.run(0) == {"Ready": "ScaledToZero"}
    from_zero.spec["replicas"] = 2
    for passes in (Passes(replicas=2), from_zero):
        assert [passes.run(minute, pod()) for minute in (1, 2)] == [{"Reconciling": "Starting"}] * 2


@PASSING
def test_a_passing_failure_of_a_needed_replica_stalls_only_once_it_persists(container, reason, words):
    passes = Passes()
    pods = read(made(**container))
    assert [passes.run(minute, *pods) for minute in (1, 10, 11)] == [waits(reason), waits(reason), stalled(reason)]
    assert words in passes.message
    assert passes.run(12, pod("new")) == {"Ready": "Serving"}


def test_a_lasting_failure_of_an_extra_replica_does_not_fail_a_resource_that_serves():
    found = Passes(**EXTRA).run(1, pod(), *read(made(state=exited(78, "error: gated"))))
    assert found == waits("EngineCannotStart") | {"Ready": "Serving"}


def test_a_replica_that_cannot_start_from_zero_is_no_extra_one():
    passes = Passes(autoscaling={"minReplicas": 0}, gateway={"replicas": 1})
    found = passes.run(1, *read(made(state=exited(78, "error: gated"))), gateways=(pod("gateway"),))
    assert found == stalled("EngineCannotStart")


def test_a_long_load_is_no_failure_even_after_a_failed_attempt():
    assert Passes().run(90, *read(made(state=running(0)))) == {"Reconciling": "Starting"}
    passes = Passes()
    pods = read(made(state=running(1), lastState=exited(75, HUB_DOWN), restartCount=1))
    assert passes.run(1, *pods) == waits("DownloadFailed")
    assert passes.run(90, *pods) == {"Reconciling": "Starting"}


def test_a_stall_holds_through_each_new_attempt_until_one_gets_further():
    passes = Passes()
    for minute in (1, 11):
        passes.run(minute, *read(made(state=exited(75, HUB_DOWN, minute - 1))))
    again = read(made(state=running(15), lastState=exited(75, HUB_DOWN, 10)))
    assert passes.run(16, *again) == stalled("DownloadFailed")
    assert passes.run(18, *again) == {"Reconciling": "Starting"}


def test_a_long_wait_for_a_node_uses_up_no_patience_with_the_next_trouble():
    passes = Passes()
    for minute in (0, 60):
        assert passes.run(minute, pod(ready=False, unschedulable="no GPU")) == waits("Unschedulable")
    for minute in (61, 62):
        assert passes.run(minute, *read(made(state=exited(75, HUB_DOWN)))) == waits("DownloadFailed")


def test_a_rollout_that_waits_for_a_node_says_so():
    pods = (pod("old", current=False), pod("new", ready=False, unschedulable="Insufficient nvidia.com/gpu"))
    assert Passes().run(1, *pods) == waits("WaitingForNode")


def test_an_eviction_is_named_and_a_series_of_them_stalls():
    passes = Passes()
    once = read(evicted("a", 0, until=5), made(minute=5))
    assert [passes.run(minute, *once) for minute in (5, 40)] == [waits("Evicted")] * 2
    assert passes.message == "pod a was evicted: The node was low on resource: ephemeral-storage."
    series = [evicted("a", 0, until=5), evicted("b", 5, until=10), evicted("c", 10, until=15)]
    assert passes.run(41, *read(*series, made(minute=15))) == stalled("Evicted")
    assert passes.message.startswith("pod c was evicted, like the 2 before it: The node was low")


@pytest.mark.parametrize(("unready_at", "found"), [(5, waits("Evicted")), (50, stalled("EngineCrashing"))])
def test_an_evicted_worker_is_named_until_its_group_has_been_ready_again(unready_at, found):
    (leader,) = read(made("leader", minute=unready_at, state=exited(1, "a worker is lost"), restartCount=2))
    template = {"metadata": {"annotations": {"specfleet.dev/nodes": "2"}}}
    group = WorkerGroup({}, template, owned("set", "leader"), (made("worker", minute=5),))
    assert Passes().run(51, with_workers(leader, group, [evicted("worker", 0, until=5)])) == found


def test_pods_that_were_evicted_together_are_no_series():
    together = [evicted(name, 0, until=30) for name in "abc"]
    assert Passes().run(31, *read(*together, made(minute=30))) == waits("Evicted")


def test_an_old_eviction_is_not_blamed_for_a_later_wait():
    unready_again = {"conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": at(50)}]}
    for later in (made(minute=50), made(minute=5, status=unready_again)):
        assert Passes().run(51, *read(evicted("a", 0, until=5), later)) == {"Reconciling": "Starting"}


@pytest.mark.parametrize(
    ("key", "kind"), [("initContainerStatuses", "init container"), ("containerStatuses", "container")]
)
def test_an_injected_container_that_crashes_is_named(key, kind):
    def crashed(restarts):
        manifest = made(state={"waiting": {"reason": "PodInitializing"}})
        injected = {"name": "mesh", "restartCount": restarts, "lastState": exited(1, "starting\nno iptables")}
        manifest["status"].setdefault(key, []).append(injected)
        return read(manifest)

    passes = Passes()
    assert passes.run(1, *crashed(1)) == waits("ContainerCrashing")
    assert passes.run(2, *crashed(2)) == stalled("ContainerCrashing")
    assert passes.message == f"{kind} mesh exited with 1: no iptables"


def test_an_init_container_that_has_since_succeeded_is_no_failure():
    done = {"name": "mesh", "restartCount": 3, "state": exited(0, ""), "lastState": exited(1, "")}
    pods = read(made(state=running(1), status={"initContainerStatuses": [done]}))
    assert Passes().run(2, *pods) == {"Reconciling": "Starting"}


def test_a_container_that_is_never_created_is_named_in_the_end():
    passes = Passes()
    pods = read(made(state={"waiting": {"reason": "ContainerCreating"}}))
    assert passes.run(9, *pods) == {"Reconciling": "Starting"}
    assert [passes.run(minute, *pods) for minute in (11, 60)] == [waits("SlowStart")] * 2


def test_a_pod_that_has_served_and_stays_unready_is_named():
    unready = {"conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": at(50)}]}
    assert Passes().run(53, *read(made(state=running(1), status=unready))) == waits("PodNotReady")


def test_a_gateway_that_finds_no_node_is_named():
    passes = Passes(gateway={})
    gateway = pod("chat-gateway-x", ready=False, unschedulable="1 node(s) had untolerated taint")
    assert passes.run(1, pod(), gateways=(gateway,)) == waits("Unschedulable")
    assert passes.message == "pod chat-gateway-x: 1 node(s) had untolerated taint"


@pytest.mark.parametrize(
    ("image", "found"), [("engine:0", {"Reconciling": "Starting"}), ("engine:1", {"Ready": "Serving"})]
)
def test_a_rollout_is_not_ready_while_the_gateway_has_yet_to_follow_it_to_a_new_image(image, found):
    children = {"gateway/Deployment": {"metadata": {"annotations": {"specfleet.dev/image": image}}}}
    assert Passes(gateway={"replicas": 1}).run(1, pod(), gateways=(pod("gateway"),), children=children) == found


@pytest.mark.parametrize(
    ("workers", "reason"),
    [
        ([evicted("a", 0, until=5), made(minute=5)], "Evicted"),
        ([made(state={"waiting": {"reason": "ContainerCreating"}})], "SlowStart"),
    ],
)
def test_a_draft_worker_that_is_held_up_is_named_and_the_resource_stays_ready(workers, reason):
    passes = Passes(draft={"model": "org/small", "pool": {}})
    found = passes.run(11, pod(), draft_workers=tuple(read(*workers)))
    assert (found["Ready"], found["Degraded"]) == ("Serving", reason)


def test_a_refused_draft_degrades_a_resource_that_stays_ready():
    passes = Passes()
    old = DraftChoice("org/small")
    passes.run(0, pod(reading=Reading(IDLE, draft=old)))
    passes.spec["draft"] = {"model": "org/odd"}
    refused = Reading(IDLE, draft=old, attempt=DraftAttempt(DraftChoice("org/odd"), "another tokenizer"))
    assert passes.run(1, pod(reading=refused)) == {"Ready": "Serving", "Degraded": "DraftRefused"}
    assert "another tokenizer" in passes.message


def test_failed_passes_stall_at_once_if_the_error_is_lasting_and_else_only_if_they_go_on():
    passes = Passes()
    passes.run(0, pod())
    metadata = resource().metadata
    status = Status.model_validate(passes.status)
    lasting = failed_status(metadata, status, Cause("InternalError", ""), now=START)
    assert (holding(lasting.to_manifest()), lasting.state) == (stalled("InternalError"), status.state)
    away = Setback("ApiUnavailable", "")
    status = failed_status(metadata, status, away, now=START)
    assert holding(status.to_manifest()) == waits("ApiUnavailable") | {"Ready": "Serving"}
    assert holding(failed_status(metadata, status, away, now=START + 600).to_manifest()) == stalled("ApiUnavailable")

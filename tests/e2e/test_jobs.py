"""Jobs and their claims on the local cluster, run by the real controllers."""

import pytest

from specfleet_cli.cluster.processes import identity
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SMALL_CLAIM = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
FAIL_AT_ONCE = {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [78]}}]}


class Jobs:
    """Creates and watches Jobs of one container, and claims, in a test's namespace."""

    def __init__(self, cluster, namespace):
        self.cluster = cluster
        self.namespace = namespace
        self.path = f"/apis/batch/v1/namespaces/{namespace}/jobs"
        self.claims_path = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"

    def create(self, name, script, *args, spec=None, volumes=(), **container):
        main = {"name": "main", "image": "unused", "command": ["sh", "-c", script, "sh"], "args": args, **container}
        pod = {"restartPolicy": "Never", "containers": [main], "volumes": volumes}
        job = {"metadata": {"name": name}, "spec": {"backoffLimit": 0, "template": {"spec": pod}, **(spec or {})}}
        self.cluster.request("POST", self.path, params={"fieldValidation": "Strict"}, json=job)

    def claim(self, name, **spec):
        self.cluster.request("POST", self.claims_path, json={"metadata": {"name": name}, "spec": SMALL_CLAIM | spec})

    def get(self, kind, name):
        return self.cluster.get("-n", self.namespace, kind, name, missing_ok=True)

    def pods(self, name):
        return self.cluster.get("-n", self.namespace, "pods", "-l", f"job-name={name}")["items"]

    def condition(self, name, kind):
        def find():
            conditions = self.get("job", name)["status"].get("conditions", [])
            return next((condition for condition in conditions if condition["type"] == kind), None)

        return eventually(find)

    def ending(self, name, kind):
        """Waits for the Job's condition. Returns the phase, the exit code and the message of its only pod."""
        self.condition(name, kind)
        [pod] = self.pods(name)
        ended = pod["status"]["containerStatuses"][0]["state"]["terminated"]
        return pod["status"]["phase"], ended["exitCode"], ended.get("message")


@pytest.fixture
def jobs(cluster, namespace):
    return Jobs(cluster, namespace)


def test_a_job_ends_with_its_exit_code_and_its_termination_message(jobs):
    report = "--report=/dev/termination-log"
    fallback = {"terminationMessagePolicy": "FallbackToLogsOnError"}
    trainer = {"requests": {"cpu": "2", "memory": "8Gi"}}
    jobs.create("done", 'echo log; printf figures > "${1#*=}"', report, resources=trainer, **fallback)
    jobs.create("quiet", "echo log", **fallback)
    jobs.create("long", 'printf "%5000s" end > "$1"', "/said", terminationMessagePath="/said")
    jobs.create("crash", "echo log; exit 3", **fallback)
    policy = {"backoffLimit": 6, "podFailurePolicy": FAIL_AT_ONCE}
    jobs.create("refused", 'echo log; printf cause > "${1#*=}"; exit 78', report, spec=policy, **fallback)

    assert jobs.ending("done", "Complete") == ("Succeeded", 0, "figures")
    assert jobs.ending("quiet", "Complete") == ("Succeeded", 0, None)
    assert jobs.ending("long", "Complete") == ("Succeeded", 0, "end".rjust(4096))
    assert jobs.ending("crash", "Failed") == ("Failed", 3, "log\n")
    assert jobs.ending("refused", "Failed") == ("Failed", 78, "cause")
    assert jobs.condition("refused", "Failed")["reason"] == "PodFailurePolicy"


def test_a_pod_is_ready_only_once_its_readiness_gate_is_open(jobs, cluster):
    main = {"name": "main", "image": "unused", "command": ["sleep", "600"]}
    spec = {"containers": [main], "readinessGates": [{"conditionType": "example.com/open"}]}
    path = f"/api/v1/namespaces/{jobs.namespace}/pods"
    cluster.request("POST", path, json={"metadata": {"name": "gated"}, "spec": spec})

    def holds(kind):
        conditions = jobs.get("pod", "gated")["status"].get("conditions", [])
        return any((each["type"], each["status"]) == (kind, "True") for each in conditions)

    eventually(lambda: holds("ContainersReady"))
    assert not holds("Ready")
    opened = '{"status": {"conditions": [{"type": "example.com/open", "status": "True"}]}}'
    cluster.kubectl("-n", jobs.namespace, "patch", "pod", "gated", "--subresource=status", "-p", opened)
    eventually(lambda: holds("Ready"))


def test_a_pod_that_is_deleted_before_it_starts_counts_as_failed(jobs):
    absent = [{"secretRef": {"name": "absent"}}]
    jobs.create("stuck", "true", spec={"podReplacementPolicy": "Failed"}, envFrom=absent)
    eventually(lambda: any(pod["status"].get("containerStatuses") for pod in jobs.pods("stuck")))
    jobs.cluster.request("DELETE", f"/api/v1/namespaces/{jobs.namespace}/pods")
    assert jobs.condition("stuck", "Failed")["reason"] == "BackoffLimitExceeded"
    eventually(lambda: not jobs.pods("stuck"))


def test_a_job_deleted_in_the_foreground_outlives_its_process(jobs, tmp_path):
    # Kubernetes reduces $$ to $.
    script = "trap 'touch told' TERM; echo $$$$ > new; mv new pid; until [ -e free ]; do sleep 0.1; done"
    jobs.create("slow", script, spec={"podReplacementPolicy": "Failed"}, workingDir=str(tmp_path))
    eventually((tmp_path / "pid").exists)
    jobs.cluster.request("DELETE", f"{jobs.path}/slow", json={"propagationPolicy": "Foreground"})
    eventually((tmp_path / "told").exists)
    assert jobs.get("job", "slow")
    (tmp_path / "free").touch()
    eventually(lambda: not jobs.get("job", "slow"))
    assert not jobs.pods("slow")
    assert identity(int((tmp_path / "pid").read_text())) is None


def test_a_claim_without_a_class_gets_a_folder_until_it_is_deleted(jobs, cluster):
    jobs.claim("manual", storageClassName="")
    jobs.claim("drafts")
    jobs.create(
        "write",
        'printf sample > "${1#*=}"',
        "--capture=/store/0123456789abcdef",
        volumes=[{"name": "store", "persistentVolumeClaim": {"claimName": "drafts"}}],
        volumeMounts=[{"name": "store", "mountPath": "/store", "subPath": "chat"}],
    )
    jobs.condition("write", "Complete")
    volume = jobs.get("pvc", "drafts")["spec"]["volumeName"]
    folder = cluster.local.layout.volumes / volume
    assert (folder / "chat/0123456789abcdef").read_text() == "sample"
    assert jobs.get("pvc", "manual")["status"]["phase"] == "Pending"

    cluster.request("DELETE", f"{jobs.path}/write", json={"propagationPolicy": "Background"})
    cluster.request("DELETE", f"{jobs.claims_path}/drafts")
    eventually(lambda: not jobs.get("pv", volume))
    assert not folder.exists()


def test_a_claim_without_a_class_prefers_a_volume_of_the_users(jobs, cluster, tmp_path):
    mode = {"accessModes": ["ReadWriteOncePod"]}  # No other test's claim asks for this.
    spec = {**mode, "capacity": {"storage": "2Gi"}, "hostPath": {"path": str(tmp_path)}}
    cluster.request("POST", "/api/v1/persistentvolumes", json={"metadata": {"name": jobs.namespace}, "spec": spec})
    jobs.claim("fits", **mode)
    jobs.claim("large", **mode, resources={"requests": {"storage": "3Gi"}})
    assert eventually(lambda: jobs.get("pvc", "large")["spec"].get("volumeName")).startswith("pvc-")
    assert eventually(lambda: jobs.get("pvc", "fits")["spec"].get("volumeName")) == jobs.namespace
    assert not jobs.get("pv", f"pvc-{jobs.get('pvc', 'fits')['metadata']['uid']}")
    cluster.request("DELETE", f"/api/v1/persistentvolumes/{jobs.namespace}")

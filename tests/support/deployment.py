"""A user's view of one SpeculativeDeployment on the local cluster."""

import base64
import itertools
import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from specfleet_api import metrics
from specfleet_api.kube.conditions import is_ready
from tests.support import waiting
from tests.support.pod_command import STAND_IN_MODEL
from tests.support.waiting import PATIENCE_S

SYSTEM = "specfleet-system"
OPERATOR = "deployment/specfleet-operator"
NO_PODS = {"target": {"model": "org/model"}, "replicas": 0}
STAND_IN = {"target": {"model": STAND_IN_MODEL}, "device": "cpu"}
"""A spec whose pods run tests/support/stand_in_engine.py, on a cluster from `running_cluster`."""

# Making a client costs more than a request does, so these are shared. Like new ones, they reuse no connection.
_HTTP = httpx.Client(timeout=30, trust_env=False, headers={"Connection": "close"})
_OPENAI_HTTP = openai.DefaultHttpxClient(trust_env=False, headers={"Connection": "close"})

eventually = partial(waiting.eventually, pause_s=0.2)


def manifest(name, spec, kind="SpeculativeDeployment"):
    body = {"apiVersion": "specfleet.dev/v1alpha1", "kind": kind}
    return json.dumps(body | {"metadata": {"name": name}, "spec": spec})


def on_cpu(target, draft=None, **spec):
    """A spec for real engines that serve these models."""
    drafting = {"draft": {"model": draft}} if draft else {}
    return (
        {"target": {"model": target, "dtype": "float32"}, "device": "cpu", "kvCache": {"size": "16Mi"}}
        | drafting
        | spec
    )


def addresses_of(pods):
    """Leaves out the pods that are stopping, and those so new that they have no address."""
    return [ip for pod in pods if "deletionTimestamp" not in pod["metadata"] and (ip := pod["status"].get("podIP"))]


def kill(pod, number=signal.SIGKILL):
    os.kill(int(pod["metadata"]["annotations"]["specfleet.dev/pid"]), number)


def restarts(pod):
    return pod["status"]["containerStatuses"][0]["restartCount"]


class Resource:
    """Applies a SpeculativeDeployment, and then changes it, watches it and sends it requests."""

    KIND = "SpeculativeDeployment"
    LABEL = "specfleet.dev/deployment"

    def __init__(self, cluster, namespace, spec, name="chat"):
        self.cluster = cluster
        self.namespace = namespace
        self.name = name
        self.apply(spec)

    def kubectl(self, *args, **options):
        return self.cluster.kubectl("-n", self.namespace, *args, **options)

    def get(self, *args):
        """One object of the resource's namespace, or None."""
        return self.cluster.get("-n", self.namespace, *args, missing_ok=True)

    def items(self, *args):
        return self.cluster.get("-n", self.namespace, *args)["items"]

    def apply(self, spec):
        self.kubectl("apply", "-f", "-", input=manifest(self.name, spec, self.KIND))

    def patch(self, **spec):
        """Does what `kubectl patch --type=merge` does."""
        self.cluster.request(
            "PATCH",
            f"/apis/specfleet.dev/v1alpha1/namespaces/{self.namespace}/{self.KIND.lower()}s/{self.name}",
            params={"fieldManager": "kubectl-patch"},
            headers={"Content-Type": "application/merge-patch+json"},
            json={"spec": spec},
        )

    @property
    def status(self):
        return self.get(self.KIND, self.name)["status"]

    def until(self, check, timeout=PATIENCE_S):
        """Waits for a status that describes the present spec and passes `check`, and returns it."""

        def passing():
            found = self.get(self.KIND, self.name)
            status = found["status"]
            return status["observedGeneration"] == found["metadata"]["generation"] and check(status) and status

        return eventually(passing, timeout, lambda: json.dumps(self.status, indent=1))

    def condition(self, kind, status="True", reason=None, timeout=PATIENCE_S):
        """Waits for a condition, and returns it."""

        def find(found):
            matching = (c for c in found["conditions"] if (c["type"], c["status"]) == (kind, status))
            return next((c for c in matching if reason in (None, c["reason"])), None)

        return find(self.until(find, timeout))

    def decided(self, action, timeout=PATIENCE_S):
        """Waits for a decision with this action, and returns the reason of the latest."""

        def find(status):
            return next((d["reason"] for d in reversed(status["decisions"]) if d["action"] == action), None)

        return find(self.until(find, timeout))

    def assert_one_event_for_each_decision(self):
        def lists():
            events = self.items("events", "--field-selector=involvedObject.kind=SpeculativeDeployment")
            decisions = [(d["time"], d["action"], d["reason"], 1) for d in self.status["decisions"]]
            # These two warn of a pod that waits for a node or for its policy, which is no decision.
            events = [event for event in events if event["reason"] not in ("Unschedulable", "PolicyPending")]
            return sorted(decisions), sorted(
                (e["lastTimestamp"], e["reason"], e["message"], e["count"]) for e in events
            )

        eventually(lambda: (both := lists())[0] and both[0] == both[1], 15, lists)

    def warning(self, reason):
        """Waits for a Warning Event with this reason, and returns its message."""
        wanted = f"involvedObject.kind={self.KIND},involvedObject.name={self.name},type=Warning"
        return eventually(lambda: self.items("events", f"--field-selector={wanted},reason={reason}"))[-1]["message"]

    def pods(self):
        return self.items("pods", "-l", f"{self.LABEL}={self.name}")

    def ips(self):
        return addresses_of(self.pods())

    def processes(self):
        """Changes if any pod is replaced or restarted."""
        return {(pod["metadata"]["uid"], pod["metadata"]["annotations"]["specfleet.dev/pid"]) for pod in self.pods()}

    def policies(self):
        """What each engine says that it runs, as (mode, k, probe)."""
        found = []
        for ip in self.ips():
            labels = samples(ip, metrics.POLICY)[0].labels
            found.append((labels["mode"], int(labels["k"]), labels["probe"] == "true"))
        return sorted(found)

    def complete(self, ip, prompt="Once upon a time", max_tokens=48, temperature=0, model=None, **options):
        """The answer, or with `stream` the list of its chunks."""
        client = openai.OpenAI(base_url=f"http://{ip}:8000/v1", api_key="-", max_retries=0, http_client=_OPENAI_HTTP)
        answer = client.chat.completions.create(
            model=model or self.name,
            messages=[{"role": "user", "content": prompt}],
            max_tokens=max_tokens,
            temperature=temperature,
            extra_body={"ignore_eos": True},
            **options,
        )
        return list(answer) if options.get("stream") else answer

    @contextmanager
    def traffic(self, ips, clients=1, padding="", **options):
        """Keeps requests going, and fails if one does. Yields the growing list of answers."""
        stop = threading.Event()
        numbers = itertools.count()
        answers = []

        def send(ip):
            while not stop.is_set():
                answers.append(self.complete(ip, prompt=f"Request {next(numbers)}{padding}", **options))

        with ThreadPoolExecutor(clients * len(ips)) as pool:
            senders = [pool.submit(send, ip) for ip in ips * clients]
            try:
                yield answers
            finally:
                stop.set()
        for sender in senders:
            sender.result()


def wait_for_operator(cluster):
    cluster.kubectl("-n", SYSTEM, "rollout", "status", OPERATOR, "--timeout=120s")


@contextmanager
def operator_down(cluster):
    cluster.kubectl("-n", SYSTEM, "scale", OPERATOR, "--replicas=0")
    try:
        eventually(lambda: not cluster.get("-n", SYSTEM, "pods")["items"])
        yield
    finally:
        cluster.kubectl("-n", SYSTEM, "scale", OPERATOR, "--replicas=1")
        wait_for_operator(cluster)


@contextmanager
def chart_values(cluster, *values):
    """The operator as `helm upgrade` leaves it with these values, and afterwards as it was."""
    helm = [cluster.local.layout.helm, f"--namespace={SYSTEM}"]
    revision = json.loads(subprocess.check_output([*helm, "status", "specfleet", "--output=json"]))["version"]
    cluster.local.up(values)
    try:
        yield
    finally:
        subprocess.run([*helm, "rollback", "specfleet", str(revision)], check=True)
        wait_for_operator(cluster)


def operator_pods(cluster, namespace=SYSTEM):
    pods = cluster.get("-n", namespace, "pods", "-l", "app.kubernetes.io/component=operator")["items"]
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def leader(cluster, namespace=SYSTEM, release="specfleet"):
    """The one ready pod that the operator's Service selects. The local cluster has no routing to do that for us."""
    selector = cluster.get("-n", namespace, "service", f"{release}-operator")["spec"]["selector"]

    def selected():
        pods = [
            pod
            for pod in operator_pods(cluster, namespace)
            if selector.items() <= pod["metadata"]["labels"].items() and is_ready(pod["status"])
        ]
        return len(pods) == 1 and pods[0]

    return eventually(selected)


def operator_metrics(pod):
    """By name and label values, the latter in the order of the labels' names."""
    page = _HTTP.get(f"http://{pod['status']['podIP']}:8080/metrics").text
    samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
    return {(sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value for sample in samples}


def alert_token(cluster, namespace=SYSTEM, release="specfleet"):
    return base64.b64decode(cluster.get("-n", namespace, "secret", f"{release}-alerts")["data"]["token"]).decode()


def alert(namespace, name="chat", status="firing", began="2026-01-01T10:00:00.123Z", fingerprint="f1", **labels):
    """One entry of a webhook body, as Alertmanager writes it."""
    subject = {"namespace": namespace, "speculativedeployment": name}
    return {
        "status": status,
        "labels": {"alertname": "Busy", "specfleet_action": "scale-up"} | subject | labels,
        "annotations": {},
        "startsAt": began,
        "endsAt": "0001-01-01T00:00:00Z" if status == "firing" else began.replace(":00:00", ":05:00"),
        "fingerprint": fingerprint,
    }


def post_alerts(pod, token, *alerts, content=None):
    body = json.dumps({"version": "4", "alerts": alerts}) if content is None else content
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    url = f"http://{pod['status']['podIP']}:8080/alerts"
    return httpx.post(url, content=body, headers=headers, timeout=60, trust_env=False)


def pods(chat, component):
    found = chat.items("pods", "-l", f"app.kubernetes.io/component={component},specfleet.dev/deployment=chat")
    return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]


def ips(chat, component):
    return addresses_of(pods(chat, component))


def metrics_page(ip):
    return _HTTP.get(f"http://{ip}:8000/metrics").text


def samples(ip, name):
    """A pod's samples of one metric. Only their lines are parsed, since parsing a whole page is slow."""
    lines = "\n".join(line for line in metrics_page(ip).splitlines() if line.startswith(name))
    return [
        sample for family in text_string_to_metric_families(lines) for sample in family.samples if sample.name == name
    ]


def total(addresses, name):
    """A metric's sum over these pods."""
    return sum(sample.value for ip in addresses for sample in samples(ip, name))


def settled(chat):
    """Waits until the resource is ready and nothing is rolling out."""
    chat.condition("Ready", timeout=240)
    chat.condition("Reconciling", "False", timeout=240)

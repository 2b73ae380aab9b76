"""`status.savings` and `specfleet report`, on the real API server."""

import subprocess
import sys

import pytest

from specfleet_api.savings import Savings
from tests.support.deployment import NO_PODS, STAND_IN, Resource, eventually, kill, on_cpu, restarts

pytestmark = pytest.mark.slow


def report(cluster, namespace, *args, status=0):
    command = [sys.executable, "-m", "specfleet_cli", "report", f"--kubeconfig={cluster.kubeconfig}", "-n", namespace]
    done = subprocess.run([*command, *args], capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def savings(resource, check=lambda _: True):
    status = resource.until(lambda status: "savings" in status and check(Savings(**status["savings"])))
    return Savings(**status["savings"])


def test_a_fleet_that_shrinks_is_reported_and_a_price_restarts_no_pod(cluster, namespace):
    chat = Resource(cluster, namespace, STAND_IN | {"replicas": 2})
    chat.until(lambda status: status["readyReplicas"] == 2)
    before = chat.processes()
    chat.patch(cost={"hourlyPrice": 3600.5})
    assert savings(chat).peak_devices == 2
    assert chat.processes() == before
    chat.patch(replicas=0)
    savings(chat, lambda found: found.meter.holding.below_peak == 2)
    chat.patch(cost={"hourlyPrice": 1})
    found = savings(chat)
    assert found.used.money == pytest.approx(3600.5 * found.used.device_hours, rel=0.01)
    assert found.against_peak.money > 0
    assert "now 2 devices" in " ".join(report(cluster, namespace, "chat").split())


@pytest.mark.full
def test_bad_input_names_its_cause_and_leaves_the_file(cluster, namespace, tmp_path):
    chat = Resource(cluster, namespace, NO_PODS)
    chat.until(lambda status: status.get("url"))
    assert "Counting begins when a pod has a node" in report(cluster, namespace, "chat")
    file = tmp_path / "report.html"
    file.write_text("last month")
    assert '"other" not found' in report(cluster, namespace, "other", f"--html={file}", status=1)
    assert file.read_text() == "last month"
    assert "cannot write" in report(cluster, namespace, "chat", f"--html={tmp_path}/no/report.html", status=1)
    with pytest.raises(Exception, match=r"hourlyPrice.*greater than or equal to 0"):
        chat.apply(NO_PODS | {"cost": {"hourlyPrice": -1}})


@pytest.mark.full
def test_a_real_engines_work_is_credited_across_a_restart(cluster, namespace, tiny, tmp_path):
    chat = Resource(cluster, namespace, on_cpu(tiny.target, tiny.draft, speculation={"mode": "Fixed"}))
    chat.condition("Ready", timeout=180)
    with chat.traffic(chat.ips()):
        before = savings(chat, lambda found: found.draft.device_hours)
    assert 0 < before.draft_memory.kv_share < 1
    assert before.lookup.device_hours == 0  # Fixed has none

    kill(chat.pods()[0])
    eventually(lambda: restarts(chat.pods()[0]) == 1)
    resting = savings(chat, lambda found: not found.meter.serving)
    assert resting.draft_memory.busy_hours >= before.draft_memory.busy_hours
    eventually(lambda: chat.pods()[0]["status"]["containerStatuses"][0]["ready"], 180)
    with chat.traffic(chat.ips()):
        after = savings(chat, lambda found: found.draft_memory.busy_hours > resting.draft_memory.busy_hours)
    assert after.draft_memory.busy_hours < after.used.device_hours

    assert "By the draft" in report(cluster, namespace, "chat", f"--html={tmp_path}/report.html")
    assert (tmp_path / "report.html").read_text().count("<svg") == 2

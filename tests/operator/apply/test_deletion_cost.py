"""Which pods a scale-down stops."""

from specfleet_operator.apply.deletion_cost import pods_to_stop
from specfleet_operator.kube.names import PLAIN_DEPLOYMENT
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.runtimes.reading import Reading, ReplicaLoad
from tests.support.operator import pod

FULL = ReplicaLoad(0.95, 10, 0)
BLIND = Reading(problem="timed out")


def test_the_least_loaded_ready_pods_depart_and_only_when_the_count_falls():
    pods = [pod("busy", load=FULL), pod("blind", reading=BLIND), pod("light", load=ReplicaLoad(0.1, 1, 0)), pod("idle")]
    observed = Observation((*pods, pod("loading", ready=False)), {"Deployment": {"spec": {"replicas": 5}}})
    leaving = [[each.name for each in pods_to_stop(observed, replicas)] for replicas in (5, 4, 3, 1)]
    assert leaving == [[], [], ["idle"], ["idle", "light", "busy"]]


def test_each_deployment_gives_up_only_its_own_pods():
    pods = [pod("probe"), pod("busy", load=FULL, unloaded=True), pod("idle", unloaded=True)]
    observed = Observation(pods, {"Deployment": {"spec": {"replicas": 1}}, PLAIN_DEPLOYMENT: {"spec": {"replicas": 2}}})
    assert [each.name for each in pods_to_stop(observed, 1, PLAIN_DEPLOYMENT)] == ["idle"]
    assert pods_to_stop(observed, 1) == []

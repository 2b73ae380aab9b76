"""When an old pod stops before its successor starts."""

import pytest

from tests.support.operator import Fleet, pod

GPU = {"nvidia.com/gpu": "1", "memory": "8Gi"}


@pytest.mark.parametrize(
    ("message", "requests", "makes_room"),
    [
        ("0/1 nodes are available: 1 Insufficient nvidia.com/gpu. preemption: none", GPU, True),
        ("0/2 nodes are available: 1 Insufficient memory, 2 Insufficient nvidia.com/gpu.", GPU, True),
        (
            "0/1 nodes are available: 1 Insufficient memory, 1 Insufficient nvidia.com/gpu.",
            GPU | {"memory": "9Ti"},
            False,
        ),
        ("0/1 nodes are available: 1 node(s) had untolerated taint(s).", GPU, False),
    ],
)
def test_an_old_pod_gives_way_only_to_one_that_would_fit_in_its_place(message, requests, makes_room):
    fleet = Fleet(device="cuda")
    new = pod("new", ready=False, unschedulable=message, requests=requests)
    assert fleet.run(3, pod("old", current=False, requests=GPU), new) == ["MakeRoom"] * makes_room
    assert fleet.decision.max_unavailable == makes_room
    fleet.run(1, pod("new"))
    assert fleet.decision.max_unavailable == 0


@pytest.mark.parametrize(
    ("gpus", "nodes", "old_ready", "makes_room"),
    [(4, 1, True, True), (4, 2, True, True), (4, 4, True, False), (16, 1, True, False), (8, 1, False, True)],
)
def test_a_replica_of_eight_gpus_gives_way_to_one_that_needs_no_more(gpus, nodes, old_ready, makes_room):
    old = pod("old", current=False, ready=old_ready, requests={"nvidia.com/gpu": "8"})
    lacking = "1 Insufficient nvidia.com/gpu."
    new = pod("new", ready=False, unschedulable=lacking, requests={"nvidia.com/gpu": str(gpus)}, nodes=nodes)
    assert Fleet(device="cuda").run(1, old, new) == ["MakeRoom"] * makes_room

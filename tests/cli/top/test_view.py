from datetime import UTC, datetime

import pytest

from specfleet_api.settings import DraftChoice
from specfleet_cli.top import view
from specfleet_cli.top.source import Resource
from specfleet_cli.top.table import plain
from specfleet_operator.causes import Cause
from specfleet_operator.runtimes.reading import DraftAttempt, Reading, ReplicaLoad
from tests.support.operator import pod
from tests.support.statuses import NOW, after

GATED = Cause("EngineCannotStart", "org/big is gated")
VERSIONS = [
    {"version": 0, "outcome": "Base", "acceptanceRate": 0.6, "speedup": 1.2},
    {"version": 1, "outcome": "Promoted", "heldOutAcceptance": 0.82, "acceptanceRate": 0.8, "speedup": 2},
    {"version": 2, "outcome": "Trained", "heldOutAcceptance": 0.85},
]
LEARNING = {"phase": "Trial", "version": 1, "newTokens": 1200, "roundTokens": 30000, "versions": VERSIONS}


def shown(*found, later_s=0, decisions=10, height=None):
    resources = [Resource.model_validate(each) for each in found]
    now = datetime.fromtimestamp(NOW + later_s, UTC)
    return [" ".join(line.plain.split()) for line in view.lines(resources, now, False, decisions, height)]


def edited(found, name="chat", **status):
    return found | {"metadata": found["metadata"] | {"name": name}, "status": found["status"] | status}


def decision(offset_s, reason):
    return {"time": datetime.fromtimestamp(NOW + offset_s, UTC), "action": "SetK", "reason": reason}


def test_the_figures_are_those_of_the_status():
    found = edited(
        after(pod(load=ReplicaLoad(0.314, 1, 0))), speculation={"k": 5, "acceptanceRate": 0.78, "speedup": 2.6}
    )
    assert shown(found)[:2] == ["NAME STATE REPLICAS K ACCEPTANCE SPEEDUP KV", "chat Ready 1/1 5 0.78 2.60x 31%"]


def test_unknown_is_not_shown_as_zero_nor_zero_as_unknown():
    lines = shown(after(pod(reading=Reading(problem="timed out"))))
    assert lines[1] == "chat Ready 1/1 4 - - -"
    assert "chat MetricsMissing pod a: timed out" in lines
    assert shown(edited(after(pod()), speculation={"k": 0, "acceptanceRate": 0}))[1] == "chat Ready 1/1 0 0.00 - 0%"
    assert shown({"metadata": {"name": "new", "generation": 1}})[1] == "new Pending - - - - -"


@pytest.mark.parametrize(
    ("pods", "options", "state"),
    [
        ([pod(rate=0.05)], {"passes": 4}, "Fallback"),
        (
            [pod(rate=0), pod("b", unloaded=True)],
            {"passes": 3, "runtime": "vLLM", "replicas": 2, "speculation": {"unloadAfter": "5s"}},
            "Unloaded",
        ),
        ([pod(ready=False)], {}, "Starting"),
        ([pod(current=False)], {}, "RollingOut"),
        ([pod(ready=False, failure=GATED)], {}, "Stalled"),
        ([pod()], {"control": "Paused"}, "Paused"),
    ],
)
def test_the_state_is_one_word(pods, options, state):
    assert shown(after(*pods, **options))[1].split()[1] == state


def test_a_refused_draft_is_not_shown_as_fine():
    refused = Reading(draft=DraftChoice("org/old"), attempt=DraftAttempt(DraftChoice("org/small"), "another tokenizer"))
    lines = shown(after(pod(reading=refused)))
    assert lines[1].startswith("chat DraftRefused")
    assert "chat DraftRefused pod a cannot use org/small: another tokenizer" in lines


def test_an_invalid_value_in_a_status_hides_only_itself():
    found = edited(after(pod()), decisions=[decision(0, "kept"), {"time": "0000-01-01T00:00:00Z"}])
    assert shown(found)[-1] == "chat 0s SetK kept"


def test_the_newest_decisions_of_all_resources_come_first():
    a = edited(after(pod()), "a", decisions=[decision(0, "first"), decision(290, "third"), decision(290, "fourth")])
    b = edited(after(pod()), "b", decisions=[decision(100, "second")])
    assert shown(a, b, later_s=300, decisions=3)[-3:] == ["a 10s SetK fourth", "a 10s SetK third", "b 3m SetK second"]
    assert len(shown(a, b, decisions=0)) == 3


def test_an_alert_is_shown_until_it_expires():
    times = {"startsAt": datetime.fromtimestamp(NOW, UTC), "expiresAt": datetime.fromtimestamp(NOW + 60, UTC)}
    found = edited(after(pod()), alerts=[{"fingerprint": "f", "name": "KvNearFull", "action": "scale-up"} | times])
    assert "chat Alert KvNearFull asks for scale-up" in shown(found)
    assert "chat Alert KvNearFull asks for scale-up" not in shown(found, later_s=61)


@pytest.mark.parametrize("height", [10, 22, 60])
def test_a_large_fleet_fits_the_terminal_with_its_trouble_in_sight(height):
    well = edited(after(pod()), decisions=[decision(0, "why")])
    fleet = [edited(well, f"m{number}") for number in range(500)]
    lines = shown(*fleet, edited(after(pod(ready=False, failure=GATED)), "zebra"), height=height)
    assert len(lines) == height
    assert lines[1].startswith("zebra Stalled")
    listed = sum(" Ready " in line for line in lines)
    assert f"and {500 - listed} more" in lines
    assert lines[-1].endswith("SetK why")


def learning_condition(status, reason, message):
    since = datetime.fromtimestamp(NOW, UTC)
    condition = {"type": "Learning", "status": status, "reason": reason, "message": message}
    return condition | {"lastTransitionTime": since, "observedGeneration": 1}


def test_only_a_resource_that_learns_shows_its_progress_and_its_versions():
    plain_one = edited(after(pod()), "other")
    learner = edited(after(pod()), learning=LEARNING, conditions=[learning_condition("True", "Trial", "turn 3")])
    assert len(shown(plain_one, decisions=0)) == 2
    assert shown(learner, plain_one, decisions=0)[3:] == [
        "",
        "NAME LEARNING DRAFT TOKENS MESSAGE",
        "chat Trial v1 1200/30000 turn 3",
        "",
        "NAME DRAFT OUTCOME HELD-OUT ACCEPTANCE SPEEDUP",
        "chat v2 Trained 0.85 - -",
        f"chat v1* Promoted 0.82 0.80 {'#' * 12} 2.00x {'#' * 15}",
        f"chat v0 Base - 0.60 {'#' * 9} 1.20x {'#' * 9}",
    ]


def test_a_resource_that_cannot_learn_says_why():
    found = edited(after(pod()), conditions=[learning_condition("False", "StoreFailing", "the disk\nis full")])
    assert shown(found, decisions=0)[-1] == "chat - - - StoreFailing: the disk is full"


@pytest.mark.parametrize("learners", [1, 3, 50])
def test_learning_takes_only_the_room_that_is_left(learners):
    learner = edited(after(pod()), learning=LEARNING, decisions=[decision(0, "why")] * 10)
    fleet = [edited(learner, f"m{number}") for number in range(learners)]
    for height in range(10, 40):
        lines = shown(*fleet, height=height)
        assert len(lines) == min(height, len(shown(*fleet)))
        assert lines[-1].endswith("SetK why")
        if "m0 Trial v1 1200/30000 -" in lines:
            assert sum(" Ready " in line for line in lines) == learners
    assert ("m0 v2 Trained 0.85 - -" in shown(*fleet, height=22)) == (learners < 50)


def test_text_stays_text():
    text = "[red]:smile:[/x] \x1b[2J\x1b]0;title\x07 \x9b1m \u202e\r\nnext 模型"
    assert plain(text).plain == r"[red]:smile:[/x] \x1b[2J\x1b]0;title\x07 \x9b1m \u202e next 模型"
    assert plain(text).spans == []

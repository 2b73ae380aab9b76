from datetime import UTC, datetime

import pytest

from specfleet_api.settings import DraftChoice
from specfleet_cli.top import view
from specfleet_cli.top.source import Resource
from specfleet_operator.causes import Cause
from specfleet_operator.runtimes.reading import DraftAttempt, Reading, ReplicaLoad
from tests.support.operator import pod
from tests.support.statuses import NOW, after

GATED = Cause("EngineCannotStart", "org/big is gated")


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


def test_text_stays_text():
    text = "[red]:smile:[/x] \x1b[2J\x1b]0;title\x07 \x9b1m \u202e\r\nnext 模型"
    assert view.plain(text).plain == r"[red]:smile:[/x] \x1b[2J\x1b]0;title\x07 \x9b1m \u202e next 模型"
    assert view.plain(text).spans == []

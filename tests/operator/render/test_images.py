"""Which image a resource's pods run."""

import pytest

from specfleet_operator.causes import Stall
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.render.images import ImagePolicy
from specfleet_operator.render.pod import pod_settings
from tests.support.operator import resource
from tests.support.rendering import children, rendered


@pytest.mark.parametrize(
    "image", ["other/engine:2", "registry.example.com/ml/engine2:1", "x/registry.example.com/ml/engine:1"]
)
def test_an_image_off_the_allow_list_is_refused(image):
    for images in (ImagePolicy("engine:1"), ImagePolicy("engine:1", ("registry.example.com/ml/engine:*",))):
        with pytest.raises(Stall, match="allow-list"):
            images.choose(resource(image=image), Observation())


def running(image, /, **spec):
    return {"image": image, "state": PolicyState(pod_settings=pod_settings(resource(**spec).spec)).to_manifest()}


def test_a_new_default_image_waits_until_the_pods_must_roll_anyway():
    images = ImagePolicy("engine:2")
    status = running("engine:1")
    observed = Observation(children=children())
    assert images.choose(resource(status, speculation={"k": 2}, replicas=3), observed) == "engine:1"
    assert images.choose(resource(status, kvCache={"size": "1Gi"}), observed) == "engine:2"
    assert images.choose(resource(running("engine:1", image="engine:1")), observed) == "engine:2"


@pytest.mark.parametrize("written", ["engine:0", "other:1"])
def test_an_image_in_the_status_counts_only_if_it_already_runs(written):
    assert ImagePolicy("engine:2").choose(resource(running(written)), Observation(children=children())) == "engine:2"


def test_a_spec_that_names_the_former_default_keeps_it_while_its_pods_run():
    status = running("engine:1", image="engine:1")
    observed = Observation(children=children())
    assert ImagePolicy("engine:2").choose(resource(status, image="engine:1", replicas=3), observed) == "engine:1"
    for default, deployment in [
        ("other:2", resource(status, image="engine:1")),
        ("engine:5000/other", resource(status, image="engine:1")),
        ("engine:2", resource(status, image="engine:1", kvCache={"size": "1Gi"})),
        ("engine:2", resource(running("engine:0", image="engine:0"), image="engine:0")),
    ]:
        with pytest.raises(Stall):
            ImagePolicy(default).choose(deployment, observed)


def test_a_first_gateway_moves_the_engines_to_the_operators_image():
    status = {"image": "image", "state": PolicyState(pod_settings=pod_settings(resource().spec)).to_manifest()}
    chat = resource(status, gateway={})
    images = ImagePolicy("newer")
    assert images.choose(chat, Observation(children=rendered())) == "newer"
    assert images.choose(chat, Observation(children=rendered(gateway={}))) == "image"

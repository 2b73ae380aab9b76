"""Chooses the image that a resource's pods run."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from specfleet_api.resource import SpeculativeDeployment
from specfleet_operator.causes import Stall
from specfleet_operator.kube.names import optional_components
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.render.pod import pod_settings


@dataclass(frozen=True)
class ImagePolicy:
    """The operator's default image, and the patterns of those that `spec.image` may name."""

    default: str
    allowed: tuple[str, ...] = ()

    def choose(self, deployment: SpeculativeDeployment, observed: Observation) -> str:
        """Returns the image, or raises `Stall`.

        A new default waits until the pods must roll anyway, so that upgrading the operator restarts nothing.
        """
        spec = deployment.spec
        unchanged = PolicyState.load(deployment.status).pod_settings == pod_settings(spec)
        if spec.image is None:
            # A first gateway or draft pool starts on the default image, and the engines that it talks to move with it.
            adds_component = not all(observed.made_before(f"{each}/Deployment") for each in optional_components(spec))
            recorded = deployment.status.image
            if recorded and unchanged and not adds_component and _runs(recorded, observed):
                return recorded
            return self.default
        listed = spec.image == self.default or any(fnmatchcase(spec.image, pattern) for pattern in self.allowed)
        # A spec may have named the default of its day, which needed no entry in the list.
        same_repository = _repository(spec.image) == _repository(self.default)
        former_default = same_repository and unchanged and _runs(spec.image, observed)
        if not (listed or former_default):
            raise Stall(
                "ImageNotAllowed",
                f"image {spec.image} is not on the operator's allow-list;"
                " remove spec.image, or have it added to the chart's engine.allowedImages",
            )
        return spec.image


def _repository(image: str) -> str:
    """The image without its tag and digest."""
    return re.sub(r"(:[^/@]*)?(@.*)?$", "", image)


def _runs(image: str, observed: Observation) -> bool:
    """Whether the engines' Deployment has this image.

    A role that can write a resource often covers its status too, so `status.image` alone proves nothing.
    """
    deployment = observed.children.get("Deployment")
    containers = deployment["spec"]["template"]["spec"]["containers"] if deployment else []
    return any(container["image"] == image for container in containers)

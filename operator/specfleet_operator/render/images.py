"""Which image the engines may run."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from specfleet_api.resource import SpeculativeDeployment
from specfleet_operator.kube.names import companions
from specfleet_operator.observe.snapshot import Observation, Stall
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.render.children import made_before
from specfleet_operator.render.pod import pod_settings


@dataclass(frozen=True)
class Images:
    default: str
    allowed: tuple[str, ...] = ()

    def choose(self, deployment: SpeculativeDeployment, seen: Observation) -> str:
        spec, recorded = deployment.spec, deployment.status.image
        # A new default waits until the pods must roll anyway, so that upgrading the operator restarts nothing.
        unchanged = PolicyState.recall(deployment.status).pod_settings in (pod_settings(spec), pod_settings(spec, 2))
        if spec.image is None:
            # An older image may lack a gateway or a draft worker, and its engines could not serve one.
            unchanged = unchanged and all(made_before(f"{each}/Deployment", seen) for each in companions(spec))
            return recorded if recorded and unchanged and _runs(recorded, seen) else self.default
        listed = spec.image == self.default or any(fnmatchcase(spec.image, pattern) for pattern in self.allowed)
        # A spec may have named the default of its day, which needed no entry in the list.
        former_default = _repository(spec.image) == _repository(self.default) and unchanged and _runs(spec.image, seen)
        if not (listed or former_default):
            raise Stall(
                "ImageNotAllowed",
                f"image {spec.image} is not on the operator's allow-list;"
                " remove spec.image, or have it added to the chart's engine.allowedImages",
            )
        return spec.image


def _repository(image: str) -> str:
    return re.sub(r"(:[^/@]*)?(@.*)?$", "", image)


def _runs(image: str, seen: Observation) -> bool:
    """A role that can write a resource often covers its status too, so the record alone proves nothing."""
    deployment = seen.children.get("Deployment")
    containers = deployment["spec"]["template"]["spec"]["containers"] if deployment else []
    return any(container["image"] == image for container in containers)

"""Chooses the image that a resource's pods run."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from specfleet_api.resource import RuntimeName, Spec, SpeculativeDeployment
from specfleet_api.vllm import VLLM_CPU_IMAGE, VLLM_IMAGE
from specfleet_operator.causes import Stall
from specfleet_operator.kube.manifests import annotation
from specfleet_operator.kube.names import GATEWAY, IMAGE_ANNOTATION, optional_components
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.render.gateway import fronted_runtime
from specfleet_operator.render.layout import runtime_of
from specfleet_operator.render.pod import pod_settings


@dataclass(frozen=True)
class ImagePolicy:
    """The operator's default images, and the patterns of those that `spec.image` may name."""

    default: str
    """Our own image, for the bundled engine, the gateway and the draft pool."""
    allowed: tuple[str, ...] = ()
    vllm: str = VLLM_IMAGE
    vllm_cpu: str = VLLM_CPU_IMAGE

    def choose(self, deployment: SpeculativeDeployment, observed: Observation) -> str:
        """Returns the engines' image, or raises `Stall`.

        A new default waits until the pods must roll anyway, so that upgrading the operator restarts nothing.
        """
        spec = deployment.spec
        default = self._default_for(spec)
        unchanged = _same_settings(deployment)
        if spec.image is None:
            # A first gateway or draft pool starts on the default image, and engines that share it move with it.
            sharing = optional_components(spec) if spec.runtime is RuntimeName.SPECFLEET else []
            adds_component = not all(observed.made_before(f"{each}/Deployment") for each in sharing)
            recorded = deployment.status.image
            if recorded and unchanged and not adds_component and _runs(recorded, observed):
                return recorded
            return default
        listed = spec.image == default or any(fnmatchcase(spec.image, pattern) for pattern in self.allowed)
        # A spec may have named the default of its day, which needed no entry in the list.
        same_repository = _repository(spec.image) == _repository(default)
        former_default = same_repository and unchanged and _runs(spec.image, observed)
        if not (listed or former_default):
            raise Stall(
                "ImageNotAllowed",
                f"image {spec.image} is not on the operator's allow-list;"
                " remove spec.image, or have it added to the chart's engine.allowedImages",
            )
        return spec.image

    def choose_for_gateway(self, deployment: SpeculativeDeployment, observed: Observation) -> str | None:
        """Returns the image of a gateway that fronts vLLM, and None for one that runs the engines' image.

        It too takes a new default only when the engines roll.
        """
        if fronted_runtime(deployment.spec, observed) is RuntimeName.SPECFLEET:
            return None
        live = observed.children.get(f"{GATEWAY}/Deployment")
        stays = live and runtime_of(live) is RuntimeName.VLLM and _same_settings(deployment)
        return (annotation(live, IMAGE_ANNOTATION) if live and stays else "") or self.default

    def choose_for_trainer(self, spec: Spec, engine_image: str) -> str:
        return engine_image if spec.runtime is RuntimeName.SPECFLEET else self.default

    def _default_for(self, spec: Spec) -> str:
        if spec.runtime is RuntimeName.SPECFLEET:
            return self.default
        return self.vllm if spec.device == "cuda" else self.vllm_cpu


def _same_settings(deployment: SpeculativeDeployment) -> bool:
    """Whether the spec's part in the engines' template is the one that was last applied."""
    applied = PolicyState.load(deployment.status).pod_settings
    return applied == pod_settings(deployment.spec, applied)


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

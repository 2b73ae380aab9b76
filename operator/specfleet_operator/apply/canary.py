"""Writes the canary's weight onto its pods, where gateways read it."""

import asyncio
from http import HTTPStatus

from specfleet_api.kube.labels import CANARY_WEIGHT_ANNOTATION
from specfleet_operator.kube.client import ApiError, KubeClient
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.revision_state import CanaryPlan


async def set_canary_weights(kube: KubeClient, namespace: str, observed: Observation, plan: CanaryPlan) -> bool:
    """Returns whether it wrote. Only a pod of the present attempt that has been ready gets a weight."""

    def wanted(pod: Pod) -> float:
        return plan.weight if pod.current and (pod.ready or pod.canary_weight) else 0

    async def write(pod: Pod) -> None:
        annotations = {CANARY_WEIGHT_ANNOTATION: f"{wanted(pod):g}"}
        metadata = {"namespace": namespace, "name": pod.name, "uid": pod.uid, "annotations": annotations}
        try:
            await kube.merge({"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):  # the pod has just gone
                raise

    due = [pod for pod in observed.canary_pods if pod.canary_weight != wanted(pod)]
    await asyncio.gather(*map(write, due))
    return bool(due)

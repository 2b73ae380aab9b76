"""Brings a changed Secret to an endpoint's pods in seconds, where the kubelet alone would take a minute or two."""

import math
import time
from collections.abc import Sequence
from http import HTTPStatus

from specfleet_operator.kube.client import ApiError, KubeClient
from specfleet_operator.kube.endpoint_names import REFRESH_ANNOTATION
from specfleet_operator.observe.snapshot import Pod


class SecretRefresher:
    """Changes an annotation of each pod that lags, since the kubelet refreshes the volumes of a pod that has changed.

    The kubelet may hear of the pod before it hears of the Secret. So this is repeated, each time after twice as long.
    """

    def __init__(self, kube: KubeClient) -> None:
        self._kube = kube
        self._wanted: object = None
        self._since: dict[str, float] = {}
        self._attempts: dict[str, int] = {}
        """Both are by pod uid."""

    async def refresh(self, namespace: str, lagging: Sequence[Pod], wanted: object) -> float:
        """Returns the longest time for which one of these pods has lacked the contents that `wanted` identifies."""
        now = time.time()
        since = self._since if wanted == self._wanted else {}
        self._wanted = wanted
        self._attempts = {pod.uid: self._attempts.get(pod.uid, -1) for pod in lagging if pod.uid in since}
        self._since = {pod.uid: since.get(pod.uid, now) for pod in lagging}
        for pod in lagging:
            attempt = int(math.log2(1 + max(0, now - self._since[pod.uid])))
            if attempt != self._attempts.get(pod.uid):
                await self._annotate(namespace, pod, f"{now:.3f}")
                self._attempts[pod.uid] = attempt
        return now - min(self._since.values(), default=now)

    async def _annotate(self, namespace: str, pod: Pod, value: str) -> None:
        metadata = {"namespace": namespace, "name": pod.name, "annotations": {REFRESH_ANNOTATION: value}}
        try:
            await self._kube.merge({"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND and not error.lasting:
                raise

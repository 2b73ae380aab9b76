"""Counts the devices that a resource's pods hold."""

from collections import Counter
from collections.abc import Iterable

from specfleet_api.kube.labels import COMPONENT_LABEL, ROLE_LABEL, WORKER
from specfleet_api.kube.owners import controller_uid
from specfleet_api.resource import GPU
from specfleet_operator.kube.manifests import Manifest
from specfleet_operator.kube.names import DRAFT, ENGINE, TRAINER, TRIAL, TRIAL_LABELS
from specfleet_operator.observe.snapshot import Devices


def count_devices(pods: Iterable[Manifest], *, on_gpus: bool) -> Devices:
    """A pod holds its devices for as long as it is on a node: while it loads, crashes and drains too.

    Without GPUs, a replica is one device. So is a draft worker or a trainer, unless the engines are `on_gpus`, since
    the price is then a GPU's.
    """
    held: Counter[str] = Counter()
    for pod in pods:
        if not pod["spec"].get("nodeName") or pod["status"].get("phase") in ("Succeeded", "Failed"):
            continue
        if not controller_uid(pod):  # somebody's copy, as `kubectl debug` makes
            continue
        labels = pod["metadata"]["labels"]
        component = labels.get(COMPONENT_LABEL, "")
        is_device = labels.get(ROLE_LABEL) != WORKER if component == ENGINE else not on_gpus
        held[TRIAL if TRIAL_LABELS.items() <= labels.items() else component] += _gpus(pod) or int(is_device)
    return Devices(engines=held[ENGINE], draft_pool=held[DRAFT], training=held[TRAINER] + held[TRIAL])


def _gpus(pod: Manifest) -> int:
    limits = (str(each.get("resources", {}).get("limits", {}).get(GPU, "")) for each in pod["spec"]["containers"])
    return sum(int(limit) for limit in limits if limit.isdecimal())

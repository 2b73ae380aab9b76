"""Runs the trainer Job. A Job's pod cannot be edited, so a Job that differs is deleted, and made in a later pass."""

from specfleet_operator.kube.client import ApiError, KubeClient
from specfleet_operator.kube.manifests import Manifest, annotation, digest
from specfleet_operator.kube.names import RENDERED_ANNOTATION, TRAINER_JOB
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.render.merge import merge


async def apply_trainer(
    kube: KubeClient, wanted: Manifest | None, observed: Observation, *, keep_ended: bool
) -> tuple[bool, str | None]:
    """Returns whether anything was written, and why the API server refuses the Job, if it does.

    A refusal stalls nothing, since serving needs no trainer. With `keep_ended`, the last Job stays for its log.
    """
    live = observed.children.get(TRAINER_JOB)
    if live is None and wanted:
        try:
            await kube.create(merge(wanted, {"metadata": {"annotations": {RENDERED_ANNOTATION: digest(wanted)}}}))
        except ApiError as error:
            if error.status is None:
                raise
            return False, f"Job {wanted['metadata']['name']}: {error}"
        return True, None
    if live is None or observed.trainer is None:
        return False, None
    has_ended = observed.trainer.report or observed.trainer.failure
    stays = annotation(live, RENDERED_ANNOTATION) == digest(wanted) if wanted else keep_ended and has_ended
    if not stays:
        # The name is free only once the pods have gone, so two trainers never write at once.
        await kube.delete(live, pods_first=True)
    return not stays, None

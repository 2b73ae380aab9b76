"""Records on the engines' Deployment the spec that it was made from, and reads it back.

That spec stays in force while a new revision is tried. It is not kept in the status, which a resource's author may be
able to write, and which no rule of the API server would check as a spec. The Secret has a copy, since people delete a
Deployment to restart its pods.
"""

import json

from specfleet_api.resource import Spec
from specfleet_operator.kube.manifests import Manifest, annotation
from specfleet_operator.kube.names import APPLIED_SPEC_ANNOTATION, SETTINGS_ANNOTATION
from specfleet_operator.policy.revision import held_fields
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.render.pod import pod_settings


def applied_spec_annotations(spec: Spec) -> dict[str, str]:
    return {APPLIED_SPEC_ANNOTATION: json.dumps(held_fields(spec), sort_keys=True)}


def applied_spec(spec: Spec, live: Manifest | None, state: PolicyState) -> Spec | None:
    """The fields that wait with a revision, as `live`, the Deployment or else the Secret, has them. None if unknown."""
    if live is None:
        return None
    try:
        return Spec.model_validate_json(annotation(live, APPLIED_SPEC_ANNOTATION))
    except ValueError:
        return _from_state(spec, live, state) if "spec" in live else None


def _from_state(spec: Spec, live: Manifest, state: PolicyState) -> Spec | None:
    """Without a record, as when the operator and the model are upgraded together, the state may have the old models.

    They are believed only if they give the settings of the running template.
    """
    if state.target is None:
        return None
    target = state.target.model_copy(update={"adapters": spec.target.adapters})
    draft = state.swap.serving or state.fixed_draft
    if draft:
        draft = draft.model_copy(update={"pool": spec.pool, "learning": spec.learning})
    earlier = spec.model_copy(update={"runtime": state.runtime, "target": target, "draft": draft})
    running = annotation(live["spec"]["template"], SETTINGS_ANNOTATION)
    return earlier if pod_settings(earlier, running) == running else None

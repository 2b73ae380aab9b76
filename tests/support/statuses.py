"""Resources as the API server would give them, with a status from the operator's own code."""

from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.status.build import Outcome, build_status
from tests.support.operator import resource

NOW = 1_000_000


def after(*pods, passes=1, outcome=None, **spec):
    status = None
    for number in range(passes):
        deployment = resource(status, **spec)
        observed = Observation(pods)
        now = NOW + 5 * number
        decision = decide(deployment.spec, observed, PolicyState.load(deployment.status), now)
        status = build_status(deployment, observed, decision, outcome or Outcome("engine:1"), now=now).to_manifest()
    return resource(status, **spec).to_manifest()

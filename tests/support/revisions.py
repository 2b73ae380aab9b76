"""Runs the operator's pure steps over a resource whose Deployments get their pods at once."""

import json
from dataclasses import replace

from specfleet_api.policy import POLICY_ENV, Policy
from specfleet_api.resource import RuntimeName
from specfleet_operator.kube.names import CANARY_DEPLOYMENT, child_key
from specfleet_operator.observe.snapshot import GatewayStats, Observation, Pod
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.revision import choose_specs
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.render.applied_spec import applied_spec
from specfleet_operator.render.children import render
from specfleet_operator.render.pod import pod_settings
from specfleet_operator.runtimes.reading import Reading, SpeculationCounts, SplitCount, Traffic
from specfleet_operator.status.build import Outcome, build_status
from tests.support.operator import IDLE, resource

SCORES = {"org/big": 0.76, "org/next": 0.75, "org/tiny": 1.31, "org/ruined": 2.4}
INTERVAL_S = 5


def serving(replies=10, token_s=0.02, failed=0, acceptance=0.7, first_token_s=0.1, cached=0.5):
    """A pod's counts for one interval. Each reply has a prompt of 100 tokens, and 25 tokens after its first."""
    traffic = Traffic(
        seconds=INTERVAL_S,
        arrived=replies,
        finished=replies,
        failed=failed,
        tokens=26 * replies,
        first_token={1: replies},
        first_token_s=replies * first_token_s,
        between_tokens_s=25 * replies * token_s,
        prompt_tokens=100 * replies,
        cached_tokens=100 * replies * cached,
    )
    trials = 20 * replies
    return {"traffic": traffic, "work": SpeculationCounts(trials, acceptance * trials, replies / 4, replies / 2)}


class Revisions:
    """A resource that serves org/big. Nothing but its status and its children lasts from one pass to the next."""

    def __init__(self, scores=SCORES, **spec):
        self.fields = spec
        self.scores = scores
        self.status = None
        self.children = {}
        self.now = 1_000_000
        self.old = {}
        self.new = {}
        """What the replicas and the canary's pods report, as `serving` gives it."""
        self.edit_replica = self.edit_canary = lambda pod: pod
        self.split = {"canary": 100, "stable": 100}
        """The gateways' totals for the canary's first pod."""
        self.observed = {}
        self.weight = 0
        self.run(2)

    def change(self, model=None, passes=4, **spec):
        self.fields |= spec | ({"target": {"model": model}} if model else {})
        return self.run(passes)

    def run(self, passes, interval_s=INTERVAL_S):
        """Returns the actions that concern revisions."""
        actions = [change.action for _ in range(passes) for change in self._pass(interval_s).changes]
        return [each for each in actions if each in ("TryTarget", "PromoteTarget", "RollBack", "MakeRoom")]

    def _pass(self, interval_s):
        self.now += interval_s
        chat = resource(self.status, **self.fields)
        state = PolicyState.load(chat.status)
        applied = applied_spec(chat.spec, self.children.get("Deployment") or self.children.get("Secret"), state)
        specs = choose_specs(chat.spec, applied, state, has_ready_pod=False)
        chat = chat.model_copy(update={"spec": specs.in_force})
        canaries = (replace(pod, canary_weight=self.weight) for pod in self._pods(CANARY_DEPLOYMENT, self.new))
        settings = pod_settings(chat.spec, state.pod_settings)
        is_current = state.pod_settings in ("", settings)
        replicas = (replace(pod, current=is_current) for pod in self._pods("Deployment", self.old))
        gateway = self.children.get("gateway/Deployment")
        observed = Observation(
            pods=tuple(map(self.edit_replica, replicas)),
            canary_pods=tuple(map(self.edit_canary, canaries)),
            gateways=(Pod("a", runtime=_runtime(gateway)), Pod("b", runtime=_runtime(gateway))) if gateway else (),
            gateway_stats=GatewayStats(
                split=tuple(SplitCount(f"{CANARY_DEPLOYMENT}-0", *count) for count in self.split.items())
            ),
            children=self.children,
            **self.observed,
        )
        self.decision = decide(chat.spec, observed, state, self.now, specs.candidate)
        if chat.spec.control != "Paused":
            made = render(chat, self.decision, "image", "t" * 16, observed=observed)
            self.children = {child_key(child): child for child in made}
            self.weight = self.decision.canary.weight
        status = build_status(chat, observed, self.decision, Outcome("image"), now=self.now)
        self.status = json.loads(json.dumps(status.to_manifest()))
        return self.decision

    def _pods(self, key, counts):
        if key not in self.children:
            return []
        score = self.scores.get(self.model(key))
        withheld = not self.policy(key).admits(score)
        reading = Reading(bits_per_byte=score, withheld=True) if withheld else Reading(IDLE, **counts)
        reading = replace(reading, bits_per_byte=score)
        return [Pod(f"{key}-{number}", ready=not withheld, reading=reading) for number in range(self.replicas(key))]

    def container(self, key):
        return self.children[key]["spec"]["template"]["spec"]["containers"][0]

    def model(self, key="Deployment"):
        return next(arg for arg in self.container(key)["args"] if arg.startswith("org/"))

    def replicas(self, key="Deployment"):
        return self.children[key]["spec"]["replicas"] if key in self.children else None

    def variables(self, key):
        """What a pod that starts now would read from the ConfigMap."""
        sources = {
            each["name"]: each.get("valueFrom", {}).get("configMapKeyRef") for each in self.container(key)["env"]
        }
        return {
            name: self.children["ConfigMap"]["data"].get(source["key"]) for name, source in sources.items() if source
        }

    def policy(self, key="Deployment"):
        return Policy.from_json(self.variables(key)[POLICY_ENV])

    def condition(self, kind):
        """Its reason and message, if it is true."""
        [found] = [each for each in self.status["conditions"] if each["type"] == kind]
        return f"{found['reason']}: {found['message']}" if found["status"] == "True" else None


def _runtime(deployment):
    return RuntimeName.of_pod(deployment["spec"]["template"]["metadata"]["labels"])
